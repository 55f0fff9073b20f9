/* Stands for jemalloc and its like. */
#include <stddef.h>

void *__libc_malloc(size_t);

void *malloc(size_t len) { return __libc_malloc(len); }
