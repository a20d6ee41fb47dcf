// Answers with two variables that the Deployment sets.
#include <stdio.h>
#include <stdlib.h>

int main(void) {
    printf("Content-Type: text/plain\n\n%s %s", getenv("VERSION"), getenv("POD_IP"));
    return 0;
}
