/* Checks arguments, and calls the kernels for this CPU. build.py compiles those and writes kernels.inc. */
#include "blockscale.h"

#include <fenv.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* ScaleLayout, in formats/microscaling.py. */
typedef struct {
    int64_t panel, quarter, line, quad, block;
} layout;

typedef void quantizer(int64_t start, int64_t stop, const void *source, int64_t columns, double factor,
                       int64_t carry, int64_t headroom, double unit, uint8_t *row_payload, uint8_t *row_scales,
                       const layout *row_layout, uint8_t *column_payload, uint8_t *column_scales,
                       const layout *column_layout);
typedef void transposer(int64_t start, int64_t stop, const void *source, int64_t rows, int64_t columns,
                        const uint8_t *scales, int64_t scale_stride, uint8_t *out);
typedef void scale_mover(int64_t start, int64_t stop, const uint8_t *source, const layout *source_layout,
                         uint8_t *target, const layout *target_layout, int64_t blocks);
typedef void encoder(const void *source, int64_t kind, int64_t rows, int64_t columns, double divisor,
                     const float *importance, uint8_t *out, double *sums);
typedef void decoder(int64_t start, int64_t stop, const uint8_t *data, float *out);

typedef struct {
    const char *name;
    bool (*runs_here)(void);
    quantizer *quantizer[3 * 2]; /* by input type, then FP8 type */
    transposer *transposer[3 * 2];
    scale_mover *scale_mover[1];
    encoder *encoder[2 * 2]; /* by ROCmFP4 type, then whether there are weights */
    decoder *decoder[2];
} path;

typedef struct {
    double factor;
    int64_t carry, headroom;
    double unit;
} scale_rule;

/* PATHS, fastest first; SCALE_RULES and ROCMFP4_BLOCK_BYTES, by type; TILE_ROWS and STRIP. */
#include "kernels.inc"

static const path *active;

__attribute__((constructor)) static void choose_path(void) {
#ifdef __x86_64__
    __builtin_cpu_init();
#endif
    const char *asked = getenv("BLOCKSCALE_ISA");
    for (size_t i = 0; i < sizeof PATHS / sizeof *PATHS && !active; i++) {
        if (PATHS[i].runs_here() && (!asked || !*asked || !strcasecmp(asked, PATHS[i].name))) active = &PATHS[i];
    }
}

/* A caller may round another way, trap, or flush subnormals, as every program linked with -ffast-math does. */
#define IN_DEFAULT_FLOAT_MODE(call) \
    do {                            \
        fenv_t callers;             \
        fegetenv(&callers);         \
        fesetenv(FE_DFL_ENV);       \
        call;                       \
        fesetenv(&callers);         \
    } while (0)

static int64_t divide_up(int64_t n, int64_t k) { return (n + k - 1) / k; }
static int64_t padded_lines(int64_t lines) { return divide_up(lines, 128) * 128; }
static int64_t padded_blocks(int64_t length) { return divide_up(length, 128) * 4; }

static layout strided(int64_t line, int64_t block) { return (layout){128 * line, 32 * line, line, 4 * block, block}; }

static layout scale_layout(int64_t lines, int64_t length, bool columnwise, bool swizzled) {
    if (swizzled) return (layout){128 * padded_blocks(length), 4, 16, 512, 1};
    return columnwise ? strided(1, padded_lines(lines)) : strided(padded_blocks(length), 1);
}

/* The limit keeps every byte offset within 64 bits. */
static bool has_whole_blocks(int64_t rows, int64_t cols) {
    const int64_t limit = INT64_C(1) << 56;
    return rows >= 0 && cols >= 0 && cols % 32 == 0 && rows <= limit && cols <= limit / (rows ? rows : 1);
}

static bool fits_mxfp8(int64_t rows, int64_t cols) { return has_whole_blocks(rows, cols) && rows % 32 == 0; }
static bool is_float(blockscale_dtype type) { return type >= BLOCKSCALE_FLOAT32 && type <= BLOCKSCALE_BFLOAT16; }
static bool is_fp8(blockscale_dtype type) { return type == BLOCKSCALE_FLOAT8_E4M3 || type == BLOCKSCALE_FLOAT8_E5M2; }

static bool is_rocmfp4(blockscale_rocmfp4_type type) {
    return type == BLOCKSCALE_Q4_0_ROCMFP4 || type == BLOCKSCALE_Q4_0_ROCMFP4_FAST;
}

static int mxfp8_variant(blockscale_dtype input_dtype, blockscale_dtype fp8_dtype) {
    return (input_dtype - BLOCKSCALE_FLOAT32) * 2 + (fp8_dtype - BLOCKSCALE_FLOAT8_E4M3);
}

static blockscale_status check(bool types_fit, bool shape_fits, bool has_buffers) {
    if (!active) return BLOCKSCALE_BAD_ISA;
    if (!types_fit) return BLOCKSCALE_BAD_TYPE;
    if (!shape_fits) return BLOCKSCALE_BAD_SHAPE;
    return has_buffers ? BLOCKSCALE_OK : BLOCKSCALE_NULL_POINTER;
}

const char *blockscale_status_message(blockscale_status status) {
    switch (status) {
    case BLOCKSCALE_OK: return "success";
    case BLOCKSCALE_NULL_POINTER: return "a buffer that is needed is NULL";
    case BLOCKSCALE_BAD_SHAPE: return "a size is negative, too large or not a multiple of 32";
    case BLOCKSCALE_BAD_TYPE: return "this function does not take that type";
    case BLOCKSCALE_BAD_ISA: return "BLOCKSCALE_ISA names no instruction set of this CPU; unset it";
    }
    return "unknown status";
}

const char *blockscale_isa(void) { return active ? active->name : NULL; }

int64_t blockscale_mxfp8_scale_bytes(int64_t rows, int64_t cols, bool columnwise) {
    if (!fits_mxfp8(rows, cols)) return -1;
    return columnwise ? padded_lines(cols) * padded_blocks(rows) : padded_lines(rows) * padded_blocks(cols);
}

blockscale_status blockscale_mxfp8_quantize(const void *input, blockscale_dtype input_dtype,
                                            uint8_t *output_rowwise, uint8_t *scale_inv_rowwise,
                                            uint8_t *output_columnwise, uint8_t *scale_inv_colwise,
                                            int64_t rows, int64_t cols, blockscale_dtype fp8_dtype,
                                            bool with_gemm_swizzled_scales) {
    bool empty = !rows || !cols;
    bool has_buffers = input && !output_rowwise == !scale_inv_rowwise &&
                       (scale_inv_colwise || (output_rowwise && !output_columnwise));
    blockscale_status status =
        check(is_float(input_dtype) && is_fp8(fp8_dtype), fits_mxfp8(rows, cols), empty || has_buffers);
    if (status || empty) return status;

    if (scale_inv_rowwise) memset(scale_inv_rowwise, 0, blockscale_mxfp8_scale_bytes(rows, cols, false));
    if (scale_inv_colwise) memset(scale_inv_colwise, 0, blockscale_mxfp8_scale_bytes(rows, cols, true));
    layout by_rows = scale_layout(rows, cols, false, with_gemm_swizzled_scales);
    layout by_columns = scale_layout(cols, rows, true, with_gemm_swizzled_scales);
    scale_rule rule = SCALE_RULES[fp8_dtype - BLOCKSCALE_FLOAT8_E4M3];
    IN_DEFAULT_FLOAT_MODE(active->quantizer[mxfp8_variant(input_dtype, fp8_dtype)](
        0, rows, input, cols, rule.factor, rule.carry, rule.headroom, rule.unit, output_rowwise,
        scale_inv_rowwise, &by_rows, output_columnwise, scale_inv_colwise, &by_columns));
    return BLOCKSCALE_OK;
}

blockscale_status blockscale_mxfp8_scaling_transpose_cast_v2(const void *input, blockscale_dtype input_dtype,
                                                             const uint8_t *scale_inv_colwise,
                                                             uint8_t *output_rowwise,
                                                             uint8_t *output_rowwise_scale_inv, int64_t rows,
                                                             int64_t cols, blockscale_dtype fp8_dtype,
                                                             bool with_gemm_swizzled_scales) {
    bool empty = !rows || !cols;
    bool has_buffers = input && scale_inv_colwise && output_rowwise && output_rowwise_scale_inv;
    blockscale_status status =
        check(is_float(input_dtype) && is_fp8(fp8_dtype), fits_mxfp8(rows, cols), empty || has_buffers);
    if (status || empty) return status;

    /* Compact output keeps the input's padding. Swizzled padding is zero. */
    int64_t lines = padded_lines(cols), blocks = padded_blocks(rows);
    if (with_gemm_swizzled_scales) {
        memset(output_rowwise_scale_inv, 0, lines * blocks);
        lines = cols, blocks = rows / 32;
    }
    layout from = scale_layout(cols, rows, true, false);
    layout to = scale_layout(cols, rows, false, with_gemm_swizzled_scales);
    active->scale_mover[0](0, lines, scale_inv_colwise, &from, output_rowwise_scale_inv, &to, blocks);
    int64_t tiles = divide_up(rows, TILE_ROWS) * divide_up(cols, STRIP);
    IN_DEFAULT_FLOAT_MODE(active->transposer[mxfp8_variant(input_dtype, fp8_dtype)](
        0, tiles, input, rows, cols, scale_inv_colwise, padded_lines(cols), output_rowwise));
    return BLOCKSCALE_OK;
}

blockscale_status blockscale_mxfp8_scaling_transpose_cast(const void *input, blockscale_dtype input_dtype,
                                                          const uint8_t *scale_inv_colwise,
                                                          uint8_t *output_rowwise,
                                                          uint8_t *output_rowwise_scale_inv, int64_t rows,
                                                          int64_t cols) {
    return blockscale_mxfp8_scaling_transpose_cast_v2(input, input_dtype, scale_inv_colwise, output_rowwise,
                                                      output_rowwise_scale_inv, rows, cols,
                                                      BLOCKSCALE_FLOAT8_E4M3, false);
}

int64_t blockscale_rocmfp4_bytes(int64_t rows, int64_t cols, blockscale_rocmfp4_type type) {
    if (!is_rocmfp4(type) || !has_whole_blocks(rows, cols)) return -1;
    return rows * cols / 32 * ROCMFP4_BLOCK_BYTES[type - BLOCKSCALE_Q4_0_ROCMFP4];
}

blockscale_status blockscale_rocmfp4_encode(const void *input, blockscale_dtype input_dtype,
                                            const float *importance, uint8_t *output, int64_t rows,
                                            int64_t cols, blockscale_rocmfp4_type type) {
    bool empty = !rows || !cols;
    blockscale_status status =
        check(is_float(input_dtype) && is_rocmfp4(type), has_whole_blocks(rows, cols), empty || (input && output));
    if (status || empty) return status;

    /* Without weights, blocks are independent, and neighbours in memory can share a vector. */
    if (!importance) rows = rows * cols / 32, cols = 32;
    double sums[2];
    IN_DEFAULT_FLOAT_MODE(active->encoder[(type - BLOCKSCALE_Q4_0_ROCMFP4) * 2 + (importance != NULL)](
        input, input_dtype - BLOCKSCALE_FLOAT32, rows, cols, 1.0, importance, output, sums));
    return BLOCKSCALE_OK;
}

blockscale_status blockscale_rocmfp4_decode(const uint8_t *input, float *output, int64_t rows, int64_t cols,
                                            blockscale_rocmfp4_type type) {
    bool empty = !rows || !cols;
    blockscale_status status = check(is_rocmfp4(type), has_whole_blocks(rows, cols), empty || (input && output));
    if (status || empty) return status;

    IN_DEFAULT_FLOAT_MODE(active->decoder[type - BLOCKSCALE_Q4_0_ROCMFP4](0, rows * cols / 32, input, output));
    return BLOCKSCALE_OK;
}
