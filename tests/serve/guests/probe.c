// Answers with its arguments and environment, unless the query names one of the things it can do.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern char **environ;

#define HTTP(name) __attribute__((import_module("wasi_experimental_http"), import_name(name)))
HTTP("req") int http_req(const char *, int, const char *, int, const char *, int, const char *, int, short *, int *);
HTTP("body_read") int http_body_read(int, char *, int, int *);

static int fetch(const char *url, const char *headers) {
    short status;
    int handle;
    return http_req(url, strlen(url), "GET", 3, headers, strlen(headers), "", 0, &status, &handle);
}

int main(int argc, char **argv) {
    const char *query = getenv("QUERY_STRING");
    printf("Content-Type: text/plain\n\n");
    fprintf(stderr, "asked %s\n", query);
    if (!strncmp(query, "read=", 5)) {
        FILE *file = fopen(query + 5, "r");
        for (int byte; file && (byte = getc(file)) != EOF;) putchar(byte);
        printf("%s", file ? "" : "failed");
    } else if (!strncmp(query, "write=", 6)) {
        FILE *file = fopen(query + 6, "w");
        printf("%s", file && fputs("written", file) >= 0 && !fclose(file) ? "done" : "failed");
    } else if (!strncmp(query, "wait=", 5)) {
        fclose(fopen("/data/started", "w"));
        while (access(query + 5, F_OK)) usleep(10000);
        printf("waited");
    } else if (!strncmp(query, "fetch=", 6)) {
        char byte;
        int count;
        printf("%d ", http_body_read(99, &byte, 1, &count));
        printf("%d ", fetch(query + 6, "no colon\n"));
        printf("%d ", fetch(query + 6, ""));
        printf("%d", fetch(query + 6, ""));
    } else if (!strcmp(query, "sleep")) {
        sleep(3600);
    } else if (!strcmp(query, "grow")) {
        printf("%s", __builtin_wasm_memory_grow(0, 512) == (size_t)-1 ? "failed" : "done");
    } else {
        printf("argv=");
        for (int index = 0; index < argc; index++) printf("%s|", argv[index]);
        for (char **pair = environ; *pair; pair++) printf("\n%s", *pair);
    }
}
