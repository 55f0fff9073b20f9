/* What the kernels of gpu_kernels.cu and the programs that launch them agree on. */

enum { DATA, CREDIT, READ };
enum { SEGMENT = 4096, FLOOD = 5 * 4096 };
enum mistake { BAD_RANK, PAST_THE_END, BEFORE_THE_START, TOO_MANY, BAD_COUNTER, BAD_WAIT, BAD_OP, NULL_RESULT, MISTAKES };
enum callers { SHORT_BLOCK, SHORT_WARP, WARP_WITH_GAPS, BLOCK_WITH_GAPS, CALLERS };
enum { HALF_ONE = 0x3c00, BFLOAT_ONE = 0x3f80 };

/* What each warp of `rows` does to its row, and whether it then flushes. */
enum { ROW = 512 };
enum { GET_ROW, PUT_ROW, ADD_ROW, ROW_OPERATIONS, AND_FLUSH = 4 };

/* Each kernel takes a pointer to one. Ranks send to `next`, and windows have a displacement unit of 1. */
struct arguments {
    RSRDMA_Device_handle handle;
    int next, previous;
    long long round;
    unsigned char *window, *buffer;
    unsigned long long *wrong; /* how many bytes the kernel found wrong */
};

struct sums {
    long long tickets, count, most;
    double wide;
    float narrow, tiny;
    unsigned bits, unused;
};

struct swaps {
    long long count;
    unsigned short spared, real;
};
