/* The C API, from C. Takes the name of a device and a path that it may write. */
#include <longfold/longfold.h>
#include <math.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition)                                                                 \
  if (!(condition)) {                                                                     \
    fprintf(stderr, "line %d: %s\n%s\n", __LINE__, #condition, longfold_error_message()); \
    exit(1);                                                                              \
  }
#define CALL(call) EXPECT((call) == LONGFOLD_OK)
#define REFUSED(call, status, words) EXPECT((call) == (status) && strstr(longfold_error_message(), words))

enum { TOKENS = 300, DIM = 128 };
static float zeros[TOKENS][DIM], ramp[TOKENS][DIM];

static longfold_tensor* view(const void* data, size_t rank, const int64_t* shape) {
  longfold_tensor* tensor = NULL;
  CALL(longfold_tensor_view(NULL, data, LONGFOLD_F32, rank, shape, NULL, &tensor));
  return tensor;
}

/* Frees the tensor. */
static float last_element(longfold_tensor* tensor) {
  static float elements[TOKENS * DIM];
  size_t rank = 0, count = 1;
  const int64_t* shape = NULL;
  CALL(longfold_tensor_describe(tensor, NULL, &rank, &shape));
  for (size_t axis = 0; axis < rank; ++axis) count *= (size_t)shape[axis];
  CALL(longfold_tensor_read(tensor, LONGFOLD_F32, elements, count * sizeof(float)));
  longfold_tensor_free(tensor);
  return elements[count - 1];
}

static bool is_near(float got, float want) { return fabsf(got - want) <= 0.01F * fabsf(want); }

/* Keys of zeros weigh all values alike, and value t is t. */
static void use_a_cache(const longfold_device* device, const char* path, const char* program) {
  longfold_layer_options layers[2] = {LONGFOLD_LAYER_OPTIONS_INIT, LONGFOLD_LAYER_OPTIONS_INIT};
  layers[0].device = layers[1].device = device;
  layers[1].values = "f16";
  layers[1].window = 100;
  longfold_cache_options options = LONGFOLD_CACHE_OPTIONS_INIT;
  options.layer_count = 2;
  options.layers = layers;
  options.kv_heads = 1;
  longfold_cache* cache = NULL;
  REFUSED(longfold_cache_create(&options, &cache), LONGFOLD_INVALID_ARGUMENT, "head_dim");
  options.head_dim = DIM;
  CALL(longfold_cache_create(&options, &cache));
  options.size = 0;
  REFUSED(longfold_cache_create(&options, &cache), LONGFOLD_INVALID_ARGUMENT, "_INIT");

  longfold_sequence *sequence = NULL, *fork = NULL, *loaded = NULL;
  longfold_tensor* keys = view(zeros, 3, (int64_t[]){TOKENS, 1, DIM});
  longfold_tensor* values = view(ramp, 3, (int64_t[]){TOKENS, 1, DIM});
  longfold_tensor* two = view(zeros, 3, (int64_t[]){2, 1, DIM});
  longfold_tensor *out = NULL, *lse = NULL;
  CALL(longfold_sequence_create(cache, &sequence));
  const longfold_batch_entry whole = {sequence, TOKENS};
  CALL(longfold_append(&whole, 1, 0, keys, values, NULL));
  REFUSED(longfold_append(&whole, 1, 0, keys, NULL, NULL), LONGFOLD_INVALID_ARGUMENT, "values is NULL");
  CALL(longfold_step(&whole, 1, 1, keys, keys, values, NULL, NULL, &out, NULL));
  EXPECT(is_near(last_element(out), 249.5F));

  CALL(longfold_sequence_fork(sequence, &fork));
  CALL(longfold_sequence_truncate(fork, 280));
  CALL(longfold_sequence_save(fork, path));
  CALL(longfold_sequence_load(cache, path, &loaded));
  REFUSED(longfold_sequence_load(cache, program, &loaded), LONGFOLD_FILE_FOREIGN, "not a saved");
  longfold_score_options scores = LONGFOLD_SCORE_OPTIONS_INIT;
  scores.sink_logits = (float[]){logf(100)};
  scores.sink_logit_count = 1;
  CALL(longfold_attend((longfold_batch_entry[]){{sequence, 1}, {loaded, 1}}, 2, 1, two, &scores, &out, &lse));
  EXPECT(is_near(last_element(out), 229.5F / 2) && is_near(last_element(lse), logf(200)));

  int64_t length = 0;
  size_t used = 0, reserved = 0;
  CALL(longfold_sequence_length(loaded, 0, &length));
  CALL(longfold_cache_bytes(cache, &used, &reserved));
  CALL(longfold_cache_check(cache));
  longfold_cache_free(cache);
  CALL(longfold_sequence_read(loaded, 0, &lse, &out));
  EXPECT(length == 280 && used > 0 && used <= reserved && last_element(lse) == 0 && last_element(out) == 279);
  longfold_sequence_free(sequence), longfold_sequence_free(fork), longfold_sequence_free(loaded);
  longfold_tensor_free(keys), longfold_tensor_free(values), longfold_tensor_free(two);
}

static void attend_in_two_parts(const longfold_device* device) {
  longfold_attention_options options = LONGFOLD_ATTENTION_OPTIONS_INIT;
  options.layout = "shd";
  options.device = device;
  longfold_tensor *on_host = view(zeros, 3, (int64_t[]){1, 1, DIM}), *query = NULL;
  longfold_tensor *outs[2], *lses[2], *out = NULL;
  CALL(longfold_tensor_upload(on_host, device, &query));
  for (int part = 0; part < 2; ++part) {
    longfold_tensor* tokens = view(ramp[100 * part], 3, (int64_t[]){100 + 100 * part, 1, DIM});
    CALL(longfold_attention(query, tokens, tokens, &options, &outs[part], &lses[part]));
    longfold_tensor_free(tokens);
  }
  CALL(longfold_merge(2, outs, lses, &out, NULL));
  REFUSED(longfold_tensor_read(out, LONGFOLD_F32, zeros, 4), LONGFOLD_INVALID_ARGUMENT, "512 bytes");
  EXPECT(is_near(last_element(out), 149.5F));
  void* data = NULL;
  CALL(longfold_tensor_data(on_host, &data));
  EXPECT(data == zeros);
  for (int part = 0; part < 2; ++part) longfold_tensor_free(outs[part]), longfold_tensor_free(lses[part]);
  longfold_tensor_free(on_host), longfold_tensor_free(query);
}

static longfold_tensor* upload(const longfold_device* device, const void* data, longfold_dtype dtype, size_t rank,
                               const int64_t* shape) {
  longfold_tensor *on_host = NULL, *copy = NULL;
  CALL(longfold_tensor_view(NULL, data, dtype, rank, shape, NULL, &on_host));
  CALL(longfold_tensor_upload(on_host, device, &copy));
  longfold_tensor_free(on_host);
  return copy;
}

static longfold_tensor* empty(const longfold_device* device, longfold_dtype dtype, size_t rank, const int64_t* shape) {
  longfold_tensor* tensor = NULL;
  CALL(longfold_tensor_empty(device, dtype, rank, shape, &tensor));
  return tensor;
}

/* One row of 100 tokens. Its first page is encoded and then gives up its slot, and its last query sees 60 keys. */
static void attend_over_pages(const longfold_device* device) {
  longfold_paged_options options = LONGFOLD_PAGED_OPTIONS_INIT;
  options.keys = options.values = "int8";
  options.device = device;
  options.head_dim = DIM;
  longfold_paged_kernels* kernels = NULL;
  REFUSED(longfold_paged_create(&options, &kernels), LONGFOLD_INVALID_ARGUMENT, "kv_heads");
  options.kv_heads = 1;
  CALL(longfold_paged_create(&options, &kernels));
  size_t bytes = 0, exact_bytes = 0, workspace_bytes = 0;
  longfold_paged_capacity capacity = LONGFOLD_PAGED_CAPACITY_INIT;
  capacity.heads = 1, capacity.rows = 1, capacity.row_pages = 2, capacity.queries = 100;
  CALL(longfold_paged_head_bytes(kernels, &bytes, &exact_bytes));
  CALL(longfold_paged_workspace_bytes(kernels, &capacity, &workspace_bytes));
  char name[32];
  REFUSED(longfold_paged_kernel(kernels, 1, 1, LONGFOLD_F16, name, 3), LONGFOLD_INVALID_ARGUMENT, "the name takes");
  CALL(longfold_paged_kernel(kernels, 1, 1, LONGFOLD_F16, name, sizeof name));
  EXPECT(strlen(name) >= 3 && bytes < exact_bytes);

  const int64_t tokens[] = {100, 1, DIM};
  longfold_tensor *own[12], **next = own;
  longfold_paged_batch batch = LONGFOLD_PAGED_BATCH_INIT;
  REFUSED(longfold_paged_encode(kernels, &batch), LONGFOLD_INVALID_ARGUMENT, "pages is NULL");
  batch.pages = *next++ = empty(device, LONGFOLD_U8, 3, (int64_t[]){3, 1, (int64_t)bytes});
  batch.exact_pages = *next++ = empty(device, LONGFOLD_U8, 3, (int64_t[]){2, 1, (int64_t)exact_bytes});
  batch.block_table = *next++ = upload(device, (int32_t[]){2, 0}, LONGFOLD_I32, 2, (int64_t[]){1, 2});
  batch.lengths = *next++ = upload(device, (int32_t[]){100}, LONGFOLD_I32, 1, (int64_t[]){1});
  batch.query_starts = *next++ = upload(device, (int32_t[]){0, 100}, LONGFOLD_I32, 1, (int64_t[]){2});
  batch.exact_slots = *next++ = upload(device, (int32_t[]){1, -1, 0}, LONGFOLD_I32, 1, (int64_t[]){3});
  const longfold_tensor* keys = *next++ = upload(device, zeros, LONGFOLD_F32, 3, tokens);
  const longfold_tensor* values = *next++ = upload(device, ramp, LONGFOLD_F32, 3, tokens);
  const longfold_tensor* workspace = *next++ = empty(device, LONGFOLD_U8, 1, (int64_t[]){(int64_t)workspace_bytes});
  CALL(longfold_paged_store(kernels, &batch, keys, values));
  CALL(longfold_paged_encode(kernels, &batch));
  batch.exact_slots = *next++ = upload(device, (int32_t[]){1, -1, -1}, LONGFOLD_I32, 1, (int64_t[]){3});

  longfold_tensor *out = empty(device, LONGFOLD_F32, 3, tokens), *lse = empty(device, LONGFOLD_F32, 2, tokens);
  longfold_paged_attend_options scores = LONGFOLD_PAGED_ATTEND_OPTIONS_INIT;
  scores.window = 60;
  scores.sinks = *next++ = upload(device, (float[]){logf(60)}, LONGFOLD_F32, 1, (int64_t[]){1});
  scores.lse = lse;
  REFUSED(longfold_paged_attend(kernels, &batch, keys, lse, workspace, NULL), LONGFOLD_INVALID_ARGUMENT, "out has");
  CALL(longfold_paged_attend(kernels, &batch, keys, out, workspace, &scores));
  EXPECT(is_near(last_element(out), 69.5F / 2) && is_near(last_element(lse), logf(120)));
  while (next != own) longfold_tensor_free(*--next);
  longfold_paged_free(kernels);
}

/* For one token of size one and no state, out = q * k * beta * v. */
static void run_the_delta_rule(void) {
  const int64_t ones[] = {1, 1, 1, 1};
  const float q = 2, k = 3, v = 5, g = 0, beta = 0.5F;
  longfold_delta_tensors inputs = {view(&q, 4, ones), view(&k, 4, ones),    view(&v, 4, ones),
                                   view(&g, 3, ones), view(&beta, 3, ones), NULL};
  longfold_delta_tensors gradients;
  longfold_tensor *out = NULL, *state = NULL;
  CALL(longfold_gated_delta_rule(&inputs, NULL, &out, &state));
  EXPECT(is_near(last_element(out), 15) && is_near(last_element(state), 7.5F));
  CALL(longfold_gated_delta_rule_backward(&inputs, NULL, inputs.q, NULL, &gradients));
  EXPECT(is_near(last_element(gradients.q), 15) && is_near(last_element(gradients.k), 10));
  EXPECT(is_near(last_element(gradients.v), 6) && is_near(last_element(gradients.beta), 60));
  EXPECT(last_element(gradients.g) == 0 && gradients.initial_state == NULL);

  /* With the sigmoid of a beta of 0, and a gate that has no state to act on. */
  longfold_delta_options options = LONGFOLD_DELTA_OPTIONS_INIT;
  longfold_tensor *a_log = view(&g, 1, ones), *a_log_gradient = NULL;
  longfold_delta_tensors raw = {inputs.q, inputs.k, inputs.v, inputs.g, inputs.g, NULL};
  options.use_beta_sigmoid = true;
  options.a_log = a_log;
  options.a_log_gradient = &a_log_gradient;
  CALL(longfold_gated_delta_rule_backward(&raw, &options, inputs.q, NULL, &gradients));
  EXPECT(is_near(last_element(gradients.beta), 15) && last_element(a_log_gradient) == 0);
  longfold_tensor_free(gradients.q), longfold_tensor_free(gradients.k), longfold_tensor_free(gradients.v);
  longfold_tensor_free(gradients.g), longfold_tensor_free(a_log);

  /* The struct of an earlier header ends before the sigmoid, so nothing from there on is read. */
  options.size = offsetof(longfold_delta_options, use_beta_sigmoid);
  options.scale = 2;
  CALL(longfold_gated_delta_rule(&inputs, &options, &out, NULL));
  EXPECT(is_near(last_element(out), 30));
  longfold_tensor_free(inputs.q), longfold_tensor_free(inputs.k), longfold_tensor_free(inputs.v);
  longfold_tensor_free(inputs.g), longfold_tensor_free(inputs.beta);
}

int main(int count, char** arguments) {
  EXPECT(count == 3);
  EXPECT(strcmp(longfold_version(), EXPECTED_VERSION) == 0);
  for (int token = 0; token < TOKENS; ++token) {
    for (int j = 0; j < DIM; ++j) ramp[token][j] = (float)token;
  }
  longfold_device* device = NULL;
  REFUSED(longfold_device_open("abacus", &device), LONGFOLD_INVALID_ARGUMENT, "abacus");
  CALL(longfold_device_open(arguments[1], &device));
  CALL(longfold_device_self_test(device));
  use_a_cache(device, arguments[2], arguments[0]);
  attend_in_two_parts(device);
  attend_over_pages(device);
  run_the_delta_rule();
  longfold_device_free(device);
  return 0;
}
