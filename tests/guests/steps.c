// Does what its arguments say, one step after another. As a handler, its steps are the query's words.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern char **environ;

static void copy(const char *path) {
    FILE *file = fopen(path, "r");
    if (!file) exit(2);
    for (int c; (c = fgetc(file)) != EOF;) putchar(c);
    fclose(file);
}

static void append(const char *path, const char *text) {
    FILE *file = fopen(path, "a");
    if (!file || fputs(text, file) < 0 || fclose(file)) exit(2);
}

int main(int argc, char **argv) {
    if (getenv("GATEWAY_INTERFACE")) printf("Content-Type: text/plain\n\n");
    for (int i = 1; i < argc; i++) {
        const char *step = argv[i];
        fflush(stdout);
        if (!strcmp(step, "exit")) return atoi(argv[++i]);
        if (!strcmp(step, "say")) puts(argv[++i]);
        if (!strcmp(step, "complain")) fprintf(stderr, "%s\n", argv[++i]);
        if (!strcmp(step, "sleep")) sleep(atoi(argv[++i]));
        if (!strcmp(step, "cat")) copy(argv[++i]);
        if (!strcmp(step, "write")) append(argv[i + 1], argv[i + 2]), i += 2;
        if (!strcmp(step, "await"))
            for (i++; access(argv[i], F_OK);) usleep(20000);
        if (!strcmp(step, "env"))
            for (char **entry = environ; *entry; entry++) puts(*entry);
        if (!strcmp(step, "argv"))
            for (int j = 0; j < argc; j++) puts(argv[j]);
        if (!strcmp(step, "spin"))
            for (volatile int forever = 1; forever;) {}
        if (!strcmp(step, "take")) {
            size_t size = (size_t)atoi(argv[++i]) << 20;
            volatile char *block = malloc(size);
            if (!block) abort();
            for (size_t at = 0; at < size; at += 4096) block[at] = 1;
        }
    }
    return 0;
}
