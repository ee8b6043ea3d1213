// Prints the logits of a model's draft head, as llama.cpp computes them, in float32.
// Arguments: MODEL HEAD_FILE DRAFTS TOKEN... The last DRAFTS tokens are given to the head alone, one after another.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "llama.h"

static void run(llama_context *context, const llama_token *tokens, int count, int position, const float *states, size_t width) {
    llama_batch_ext *batch = llama_batch_ext_init(context);
    for (int row = 0; row < count; row++) {
        const llama_pos at = position + row, places[] = {at, at, at, 0};
        llama_batch_ext_add_token(batch, 0, tokens[row]);
        llama_batch_ext_set_pos(batch, row, places);
        llama_batch_ext_set_output_logits(batch, row, true);
        if (states && !llama_batch_ext_set_embd_state(batch, row, {states + row * width, 1, width})) exit(2);
    }
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch)) exit(3);
    llama_batch_ext_free(batch);
}

int main(int count, char **arguments) {
    ggml_backend_load_all();
    std::vector<llama_token> tokens;
    for (int at = 4; at < count; at++) tokens.push_back(atoi(arguments[at]));
    const int drafts = atoi(arguments[3]), length = tokens.size() - drafts;
    const bool is_inside = !strcmp(arguments[1], arguments[2]);

    llama_model_params loading = llama_model_default_params();
    loading.load_mtp = is_inside;
    llama_model *model = llama_model_load_from_file(arguments[1], loading);
    loading.load_mtp = true;
    llama_model *head_model = is_inside ? model : llama_model_load_from_file(arguments[2], loading);
    if (!model || !head_model) return 1;
    char architecture[64];
    llama_model_meta_val_str(head_model, "general.architecture", architecture, sizeof architecture);
    const bool has_cache = strcmp(architecture, "gemma4-assistant");
    const size_t width = llama_model_n_embd_out(head_model);

    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = 256, settings.n_threads = settings.n_threads_batch = 1;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    llama_context *target = llama_init_from_model(model, settings);
    settings.ctx_type = LLAMA_CONTEXT_TYPE_MTP, settings.ctx_other = target;
    llama_context *head = target ? llama_init_from_model(head_model, settings) : nullptr;
    if (!head) return 1;
    llama_set_embeddings_nextn(target, true, false);
    llama_set_embeddings_nextn(head, true, true);

    run(target, tokens.data(), length, 0, nullptr, 0);
    const float *all = llama_get_embeddings_nextn(target);
    std::vector<float> state(all + (length - 1) * width, all + length * width);
    if (has_cache) run(head, tokens.data() + 1, length - 1, 0, all, width);
    for (int draft = 0; draft < drafts; draft++) {
        run(head, &tokens[length + draft], 1, has_cache ? length - 1 + draft : length, state.data(), width);
        fwrite(llama_get_logits_ith(head, 0), 4, llama_vocab_n_tokens(llama_model_get_vocab(model)), stdout);
        memcpy(state.data(), llama_get_embeddings_nextn_ith(head, 0), 4 * width);
    }
}
