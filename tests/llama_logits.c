// Stock llama.cpp's logits at every position of one sequence, as raw float32.
//
//     llama_logits MODEL OUTPUT HIDDEN TOKEN...
//
// HIDDEN is "-" for the main model. Otherwise the MTP head runs, on that file's float32 hidden states.
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
    const int count = argc - 4;
    const int mtp = strcmp(argv[3], "-") != 0;

    llama_backend_init();
    struct llama_model_params model_params = llama_model_default_params();
    model_params.n_gpu_layers = 0;
#if RECENT
    model_params.load_mtp = mtp;
#endif
    struct llama_model *model = llama_model_load_from_file(argv[1], model_params);
    if (!model) return 1;

    // Float32 throughout, so that the comparison can be tight.
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = 256;
    params.n_threads = params.n_threads_batch = 1;
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    if (mtp) params.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    struct llama_context *context = llama_init_from_model(model, params);
    if (!context) return 2;

    const size_t width = llama_model_n_embd_out(model);
    struct llama_batch batch = llama_batch_init(count, mtp ? width : 0, 1);
    if (mtp) {
        FILE *hidden = fopen(argv[3], "rb");
        if (!hidden || fread(batch.embd, sizeof(float), count * width, hidden) != count * width) return 3;
        batch.token = malloc(count * sizeof(llama_token));
    }
    batch.n_tokens = count;
    for (int i = 0; i < count; i++) {
        batch.token[i] = atoi(argv[4 + i]);
        batch.pos[i] = i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = 1;
    }
    if (llama_decode(context, batch)) return 4;

    FILE *output = fopen(argv[2], "wb");
    if (!output) return 5;
    const size_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (int i = 0; i < count; i++) fwrite(llama_get_logits_ith(context, i), sizeof(float), vocabulary, output);
    return fclose(output) != 0;
}
