/* What gpu_kernels.c and its kernels agree on. */

enum { DATA, CREDIT, READ };
enum { SEGMENT = 4096, FLOOD = 5 * 4096 };
enum mistake { BAD_RANK, PAST_THE_END, BEFORE_THE_START, TOO_MANY, BAD_COUNTER, BAD_WAIT, BAD_OP, MISTAKES };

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
