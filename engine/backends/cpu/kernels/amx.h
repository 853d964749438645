/* Intel's matrix unit: eight registers of up to 16 rows of 64 bytes, and their products.
 *
 * A panel's steps are already the rows that it wants for the right-hand matrix. GCC's intrinsics
 * do not say what memory they touch, so these are assembly. */
#pragma once

#include "simd.h"

enum { AMX_ROWS = 16 };

#ifdef __AMX_TILE__
#define HAS_AMX 1

/* Registers 0 to 3 hold sums, 4 and 6 inputs, 5 and 7 weights. */
#define AMX_ZERO(sums) __asm__ volatile("tilezero %%tmm" #sums ::)
#define AMX_LOAD(to, from, stride) \
    __asm__ volatile("tileloadd (%0,%1), %%tmm" #to ::"r"(from), "r"((int64_t)(stride)) : "memory")
#define AMX_STORE(from, to, stride) \
    __asm__ volatile("tilestored %%tmm" #from ", (%0,%1)" ::"r"(to), "r"((int64_t)(stride)) : "memory")
#define AMX_ADD(product, sums, input, weights) \
    __asm__ volatile(#product " %%tmm" #weights ", %%tmm" #input ", %%tmm" #sums ::)

/* For products over DEPTH_UNIT inputs. It takes about 200 cycles. */
INLINE void configure_amx(Format precision) {
    struct {
        uint8_t palette, unused[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } shapes = {.palette = 1};
    int input_bytes = DEPTH_UNIT * (precision == BF16 ? 2 : 1);
    UNROLLED for (int i = 0; i < 8; i++) {
        shapes.bytes[i] = i == 4 || i == 6 ? input_bytes : LINE_BYTES;
        shapes.rows[i] = i == 5 || i == 7 ? input_bytes / 4 : AMX_ROWS;
    }
    __asm__ volatile("ldtilecfg %0" ::"m"(shapes));
}

/* Or the system saves the registers' 8 KiB whenever the thread gives up its core. */
INLINE void release_amx(void) { __asm__ volatile("tilerelease"); }

/* The sums of two panels stay in registers between these. They lie as [AMX_ROWS][2]. */
INLINE void load_amx_sums(const Strip *sums) {
    AMX_LOAD(0, sums, 2 * sizeof(Strip));
    AMX_LOAD(1, sums + 1, 2 * sizeof(Strip));
}

INLINE void add_amx_bf16(const char *input, const void *first_panel, const void *second_panel) {
    AMX_LOAD(4, input, LINE_BYTES);
    AMX_LOAD(5, first_panel, sizeof(Strip));
    AMX_ADD(tdpbf16ps, 0, 4, 5);
    AMX_LOAD(7, second_panel, sizeof(Strip));
    AMX_ADD(tdpbf16ps, 1, 4, 7);
}

INLINE void store_amx_sums(Strip *sums) {
    AMX_STORE(0, sums, 2 * sizeof(Strip));
    AMX_STORE(1, sums + 1, 2 * sizeof(Strip));
}
#else
#define HAS_AMX 0

INLINE void configure_amx(Format precision) { (void)precision; }
INLINE void release_amx(void) {}
#endif
