// llama_quantize SOURCE OUTPUT FILE_TYPE, for a llama.cpp that is built without its programs.
#include <llama.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    struct llama_model_quantize_params params = llama_model_quantize_default_params();
    params.ftype = atoi(argv[3]);
    params.nthread = 1;
    llama_backend_init();
    return llama_model_quantize(argv[1], argv[2], &params);
}
