/* A put may come from any memory that can be read, though a NIC's provider may pin only what can be written. */
#include <sys/mman.h>
#include <unistd.h>

#include "support.h"

enum { BYTES = 1 << 20 };

/* Collective. All ranks give the same bytes. The sizes lie on both sides of what a bounce buffer takes. */
static void put_from(const char *origin) {
    struct window w = open_window(CREATE_MALLOC, BYTES);
    for (int bytes = BYTES; bytes >= 1024; bytes /= 32) {
        memset(w.base, 0xff, BYTES);
        MPI_Win_fence(0, w.win);
        MPI_Put(origin, bytes, MPI_BYTE, w.next, 0, bytes, MPI_BYTE, w.win);
        MPI_Win_fence(0, w.win);
        CHECK_BYTES(w.base, origin, bytes);
    }
    close_window(&w);
}

static char *map(void *where, int protection, int flags, int file) {
    char *memory = mmap(where, BYTES, protection, flags, file, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static char *map_pattern(void) {
    char *memory = map(NULL, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    fill_pattern(memory, BYTES, 1);
    return memory;
}

static void constants(void) {
    static const char table[BYTES] = {1, 2, 3, [BYTES - 1] = 4};
    put_from(table);
}

static void a_file_mapped_where_a_buffer_was(void) {
    char *memory = map_pattern(), *contents = new_pattern(BYTES, 2);
    put_from(memory);
    FILE *file = tmpfile();
    CHECK(file && fwrite(contents, BYTES, 1, file) == 1 && fflush(file) == 0 && munmap(memory, BYTES) == 0);
    put_from(map(memory, PROT_READ, MAP_SHARED | MAP_FIXED_NOREPLACE, fileno(file)));
    munmap(memory, BYTES), fclose(file), free(contents);
}

static void one_protected_page_in_the_middle(void) {
    char *memory = map_pattern();
    CHECK(mprotect(memory + BYTES / 2, getpagesize(), PROT_READ) == 0);
    put_from(memory);
    munmap(memory, BYTES);
}

int main(void) {
    start();
    RUN(constants);
    RUN(a_file_mapped_where_a_buffer_was);
    RUN(one_protected_page_in_the_middle);
    return finish();
}
