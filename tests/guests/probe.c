// Does what its arguments say, one command after another, and prints what happened.
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define HTTP(name) __attribute__((import_module("wasi_experimental_http"), import_name(#name)))
HTTP(req) int http_req(const char *, int, const char *, int, const char *, int, const char *, int, unsigned short *, int *);
HTTP(close) int http_close(int);
HTTP(header_get) int http_header_get(int, const char *, int, char *, int, int *);
HTTP(headers_get_all) int http_headers_get_all(int, char *, int, int *);
HTTP(body_read) int http_body_read(int, char *, int, int *);

extern char **environ;
static char buffer[65536];

static void say(const char *what, long result) {
    if (result < 0) printf("%s: %s\n", what, strerror(errno));
    else printf("%s: %ld\n", what, result);
}

static void show(int code, const int *size) { printf("%d %.*s\n", code, code ? 0 : *size, buffer); }

int main(int argc, char **argv) {
    int fd = -1, size = 0;
#define IS(name) !strcmp(*word, name)
#define NUMBER atoi(*++word)
    for (char **word = argv + 1; *word; word++, fflush(stdout)) {
        if (IS("exit")) return NUMBER;
        else if (IS("trap")) __builtin_trap();
        else if (IS("spin")) for (volatile int i = 0;; i++) {}
        else if (IS("sleep")) usleep(1000 * NUMBER);
        else if (IS("flood")) for (fd = NUMBER, size = NUMBER; size--;) write(fd, buffer, sizeof buffer);
        else if (IS("cat")) for (int n; (n = read(0, buffer, sizeof buffer)) > 0;) fwrite(buffer, 1, n, stdout);
        else if (IS("env")) for (char **entry = environ; *entry; entry++) puts(*entry);
        else if (IS("echo")) while (word[1]) puts(*++word);
        else if (IS("alloc")) {
            size = NUMBER << 20;
            long page = __builtin_wasm_memory_grow(0, size >> 16);  // malloc would round up.
            if (page < 0) return 3;
            memset((char *)(page << 16), 1, size);
        } else if (IS("open")) {
            const char *path = *++word, *mode = *++word;
            int access = !strchr(mode, 'w') ? O_RDONLY : strchr(mode, 'r') ? O_RDWR : O_WRONLY;
            fd = open(path, access | (strchr(mode, 'c') ? O_CREAT : 0) | (strchr(mode, 'n') ? O_NONBLOCK : 0));
            say("open", fd < 0 ? -1 : 0);
        } else if (IS("hoard")) {
            for (word++, size = 0; open(*word, O_RDONLY) >= 0;) size++;
            printf("%d: %s\n", size, strerror(errno));
        } else if (IS("read")) {
            size = read(fd, buffer, NUMBER);
            say("read", size);
            if (size > 0) fwrite(buffer, 1, size, stdout);
        } else if (IS("write")) word++, say("write", write(fd, *word, strlen(*word)));
        else if (IS("poll")) say("poll", poll(&(struct pollfd){fd, POLLIN}, 1, NUMBER));
        else if (IS("unlink")) say("unlink", unlink(*++word));
        else if (IS("ischar")) {
            struct stat status;
            say("ischar", stat(*++word, &status) ?: S_ISCHR(status.st_mode));
        } else if (IS("req")) {
            unsigned short status = 0;
            int handle = 0;
            int code = http_req(word[1], strlen(word[1]), word[2], strlen(word[2]), word[3], strlen(word[3]), word[4],
                                strlen(word[4]), &status, &handle);
            printf("%d %d %d\n", code, status, handle);
            word += 4;
        } else if (IS("header")) {
            fd = NUMBER, word++;
            show(http_header_get(fd, word[0], strlen(word[0]), buffer, atoi(word[1]), &size), &size);
            word++;
        } else if (IS("headers")) show(http_headers_get_all(NUMBER, buffer, sizeof buffer, &size), &size);
        else if (IS("body")) fd = NUMBER, show(http_body_read(fd, buffer, NUMBER, &size), &size);
        else if (IS("close")) printf("%d\n", http_close(NUMBER));
        else return 99;
    }
    return 0;
}
