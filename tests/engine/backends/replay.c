/* Runs recorded operations on another kind of CPU, where there is no Python.
 *
 * It reads a memory image whose pointers are offsets, and writes the image back afterwards. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

void tokenlane_run(const Operation *operations, int64_t count, const Batch *batch, int threads);
int tokenlane_can_run(const char *build);

int main(void) {
    struct { int64_t bytes, pointers, operations, count, batch; } head;
    if (!fread(&head, sizeof head, 1, stdin)) return 1;
    char *image = aligned_alloc(64, head.bytes);
    if (!fread(image, head.bytes, 1, stdin)) return 1;
    for (int64_t place; head.pointers-- && fread(&place, sizeof place, 1, stdin);) *(int64_t *)(image + place) += (int64_t)image;
    tokenlane_run((Operation *)(image + head.operations), head.count, (Batch *)(image + head.batch), 2);
    fprintf(stderr, "%d", tokenlane_can_run("arm_dot"));
    return !fwrite(image, head.bytes, 1, stdout);
}
