// Does to files what its arguments say, one `verb:path[:text]` each, and prints a line for each.
// Under WAGI the arguments are the query's words. A failure prints as `!` and its cause.
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char buffer[65536];

static int put(const char *path, int flags, const char *data, size_t size, int times) {
    int fd = open(path, O_WRONLY | O_CREAT | flags, 0666);
    if (fd < 0) return -1;
    while (times--)
        if (write(fd, data, size) < 0) return -1;
    return close(fd);
}

static int show(const char *path) {
    int fd = open(path, O_RDONLY);
    ssize_t size = fd < 0 ? -1 : read(fd, buffer, sizeof buffer);
    if (size < 0) return -1;
    for (ssize_t i = 0; i < size; i++) putchar(buffer[i] == '\n' ? '|' : buffer[i]);
    return close(fd);
}

static int list(const char *path) {
    struct dirent **names;
    int count = scandir(path, &names, NULL, alphasort), shown = 0;
    for (int i = 0; i < count; i++)
        if (names[i]->d_name[0] != '.') printf(shown++ ? " %s" : "%s", names[i]->d_name);
    return count < 0 ? -1 : 0;
}

static int act(const char *verb, const char *path, const char *text) {
    if (!strcmp(verb, "read")) return show(path);
    if (!strcmp(verb, "list")) return list(path);
    if (!strcmp(verb, "write")) return put(path, O_TRUNC, text, strlen(text), 1);
    if (!strcmp(verb, "fill")) return put(path, O_APPEND, buffer, 1024, atoi(text));
    if (!strcmp(verb, "mkdir")) return mkdir(path, 0777);
    if (!strcmp(verb, "remove")) return unlink(path);
    if (!strcmp(verb, "rename")) return rename(path, text);
    if (!strcmp(verb, "link")) return link(path, text);
    if (!strcmp(verb, "symlink")) return symlink(text, path);
    if (!strcmp(verb, "exit")) exit(atoi(path));
    abort();
}

int main(int argc, char **argv) {
    if (getenv("GATEWAY_INTERFACE")) printf("Content-Type: text/plain\n\n");
    for (int i = 1; i < argc; i++) {
        char *rest = argv[i], *verb = strsep(&rest, ":"), *path = strsep(&rest, ":");
        if (act(verb, path, rest) < 0)
            printf("!%s", errno == ENOENT ? "missing"
                          : errno == EPERM || errno == EACCES || errno == ENOTCAPABLE ? "denied"
                                                                                      : strerror(errno));
        putchar('\n');
    }
}
