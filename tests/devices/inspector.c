// A Linux program. Prints its environment and a byte of each file named. With no arguments it only waits.
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv, char **environment) {
    if (argc == 1) return pause();
    while (*environment) puts(*environment++);
    while (*++argv) {
        char byte;
        printf("%s: %zd\n", *argv, read(open(*argv, O_RDONLY), &byte, 1));
    }
    return 0;
}
