// A WAGI handler: headers, a blank line and the body, all on standard output.
//
//   zig cc --target=wasm32-wasi -O2 -s -Wl,-z,stack-size=65536 -o hello.wasm hello.c
#include <stdio.h>

int main(void) {
    fputs("Content-Type: text/plain\n\nHello, world!\n", stdout);
    return 0;
}
