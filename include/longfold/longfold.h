/* Longfold for C11. It follows the C++ API, whose headers give the shapes and the meaning of each option.
 *
 * A call that fails returns its status, leaves a message, and changes neither its handles nor its outputs. Every handle
 * that a call gives must be freed, in any order; freeing NULL does nothing. Start each struct of options from its
 * _INIT macro: its `size` lets a program run with later releases. Where options are optional, NULL means the defaults.
 */
#ifndef LONGFOLD_LONGFOLD_H
#define LONGFOLD_LONGFOLD_H

/* NOLINTBEGIN: this is C. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t longfold_status;
enum {
  LONGFOLD_OK,
  LONGFOLD_INVALID_ARGUMENT,
  LONGFOLD_OUT_OF_MEMORY,
  LONGFOLD_DEVICE_ERROR,
  LONGFOLD_INTERNAL_ERROR,
  LONGFOLD_FILE_REFUSED, /* By the operating system. */
  LONGFOLD_FILE_FOREIGN,
  LONGFOLD_FILE_CUT,
  LONGFOLD_FILE_DAMAGED,
  LONGFOLD_FILE_NEWER,
  LONGFOLD_FILE_MISMATCHED
};

/* Of the library that is running, as in "0.2.0". */
const char* longfold_version(void);

/* Of this thread's latest failure. It is valid until the next. */
const char* longfold_error_message(void);

/* Devices. A NULL device is "auto" for a cache or paged kernels, and elsewhere wherever the tensors lie. */

typedef struct longfold_device longfold_device;

longfold_status longfold_device_open(const char* name, longfold_device** device);
longfold_status longfold_device_self_test(const longfold_device* device);
void longfold_device_free(longfold_device* device);
/* Sends this thread's later calls on that GPU to a cudaStream_t. */
longfold_status longfold_cuda_use_stream(int ordinal, void* stream);

/* Tensors. */

typedef struct longfold_tensor longfold_tensor;
typedef int32_t longfold_dtype;
enum { LONGFOLD_F32, LONGFOLD_F16, LONGFOLD_BF16, LONGFOLD_I8, LONGFOLD_BOOL, LONGFOLD_U8, LONGFOLD_I32 };

/* Views the caller's memory: the host's, or with a CUDA device that GPU's. Strides count elements; NULL is row-major.
 */
longfold_status longfold_tensor_view(const longfold_device* device, const void* data, longfold_dtype dtype, size_t rank,
                                     const int64_t* shape, const int64_t* strides, longfold_tensor** tensor);
/* A row-major tensor with unset elements, on the device, or with NULL on the host. */
longfold_status longfold_tensor_empty(const longfold_device* device, longfold_dtype dtype, size_t rank,
                                      const int64_t* shape, longfold_tensor** tensor);
/* A copy on the device. Calls that get only such tensors do not wait for it. */
longfold_status longfold_tensor_upload(const longfold_tensor* tensor, const longfold_device* device,
                                       longfold_tensor** copy);
/* Copies the elements out in row-major order, as `dtype`. They must take just `bytes`. */
longfold_status longfold_tensor_read(const longfold_tensor* tensor, longfold_dtype dtype, void* data, size_t bytes);
/* The first element of a tensor on the host or on CUDA. Results are row-major. */
longfold_status longfold_tensor_data(const longfold_tensor* tensor, void** data);
/* `shape` is valid as long as the tensor. Any of the three may be NULL. */
longfold_status longfold_tensor_describe(const longfold_tensor* tensor, longfold_dtype* dtype, size_t* rank,
                                         const int64_t** shape);
void longfold_tensor_free(longfold_tensor* tensor);

/* The caller's own WebGPU objects, as in longfold/webgpu.h. The structs are those behind webgpu.h's handles. */

struct WGPUAdapterImpl;
struct WGPUBufferImpl;
struct WGPUCommandEncoderImpl;
struct WGPUDeviceImpl;

longfold_status longfold_webgpu_adopt(struct WGPUAdapterImpl* adapter, struct WGPUDeviceImpl* own,
                                      longfold_device** device);
longfold_status longfold_webgpu_view(const longfold_device* device, struct WGPUBufferImpl* buffer, longfold_dtype dtype,
                                     size_t rank, const int64_t* shape, const int64_t* strides, int64_t offset,
                                     longfold_tensor** tensor);
longfold_status longfold_webgpu_buffer(const longfold_tensor* tensor, struct WGPUBufferImpl** buffer);
/* Runs `calls(context)`, and returns its status unless the recording itself fails. */
longfold_status longfold_webgpu_record(const longfold_device* device, struct WGPUCommandEncoderImpl* encoder,
                                       longfold_status (*calls)(void* context), void* context);

/* Caches and their sequences. */

typedef struct longfold_cache longfold_cache;
typedef struct longfold_sequence longfold_sequence;

typedef struct {
  size_t size;
  const char* keys;
  const char* values;
  int64_t window; /* Zero for none. */
  const longfold_device* device;
  /* The RoPE, for a basis format. There is none if both the theta and the number of frequencies are zero. */
  double rope_theta;
  int32_t rope_rotary_dim; /* Zero for the default. */
  bool rope_interleaved;
  const double* rope_frequencies;
  size_t rope_frequency_count;
} longfold_layer_options;
#define LONGFOLD_LAYER_OPTIONS_INIT {sizeof(longfold_layer_options), "int4", "int4", 0, NULL, 0, 0, false, NULL, 0}

enum { LONGFOLD_AUTO = -1 };

typedef struct {
  size_t size;
  size_t layer_count;
  const longfold_layer_options* layers; /* An array with one for each, or NULL for the defaults. */
  int32_t kv_heads;
  int32_t head_dim;
  int32_t value_dim;    /* Zero for `head_dim`. */
  longfold_dtype dtype; /* Of exact tokens. LONGFOLD_AUTO is bf16 if the first tokens are, and otherwise f16. */
  int64_t hot_tokens;
  int64_t exact_prefix;
  uint64_t seed;
  int64_t max_tokens; /* Zero for no capacity. */
  int64_t max_sequences;
} longfold_cache_options;
#define LONGFOLD_CACHE_OPTIONS_INIT {sizeof(longfold_cache_options), 1, NULL, 0, 0, 0, LONGFOLD_AUTO, 128, 4, 0, 0, 1}

longfold_status longfold_cache_create(const longfold_cache_options* options, longfold_cache** cache);
/* Either may be NULL. */
longfold_status longfold_cache_bytes(const longfold_cache* cache, size_t* used, size_t* reserved);
longfold_status longfold_cache_check(const longfold_cache* cache);
void longfold_cache_free(longfold_cache* cache);

longfold_status longfold_sequence_create(const longfold_cache* cache, longfold_sequence** sequence);
longfold_status longfold_sequence_load(const longfold_cache* cache, const char* path, longfold_sequence** sequence);
longfold_status longfold_sequence_save(const longfold_sequence* sequence, const char* path);
longfold_status longfold_sequence_fork(const longfold_sequence* sequence, longfold_sequence** fork);
longfold_status longfold_sequence_truncate(longfold_sequence* sequence, int64_t length);
longfold_status longfold_sequence_reserve(longfold_sequence* sequence, int64_t steps);
longfold_status longfold_sequence_length(const longfold_sequence* sequence, int32_t layer, int64_t* length);
longfold_status longfold_sequence_read(const longfold_sequence* sequence, int32_t layer, longfold_tensor** keys,
                                       longfold_tensor** values);
void longfold_sequence_free(longfold_sequence* sequence);

/* Attention. Wherever `lse` is not NULL, it gets the log-sum-exps. */

typedef struct {
  size_t size;
  float scale;   /* Zero for 1 / sqrt(head_dim). */
  float softcap; /* Zero for none. */
  const float* sink_logits;
  size_t sink_logit_count;
} longfold_score_options;
#define LONGFOLD_SCORE_OPTIONS_INIT {sizeof(longfold_score_options), 0, 0, NULL, 0}

/* A sequence's share of a call: the next `tokens` rows of its tensors. A batch has at least one. */
typedef struct {
  longfold_sequence* sequence;
  int64_t tokens;
} longfold_batch_entry;

/* `token_ids` is NULL, or has one for each row of the keys. */
longfold_status longfold_append(const longfold_batch_entry* batch, size_t count, int32_t layer,
                                const longfold_tensor* keys, const longfold_tensor* values, const int64_t* token_ids);
/* Causal, for the newest tokens. */
longfold_status longfold_attend(const longfold_batch_entry* batch, size_t count, int32_t layer,
                                const longfold_tensor* queries, const longfold_score_options* scores,
                                longfold_tensor** out, longfold_tensor** lse);
longfold_status longfold_step(const longfold_batch_entry* batch, size_t count, int32_t layer,
                              const longfold_tensor* queries, const longfold_tensor* keys,
                              const longfold_tensor* values, const int64_t* token_ids,
                              const longfold_score_options* scores, longfold_tensor** out, longfold_tensor** lse);

typedef struct {
  size_t size;
  const char* layout;
  const longfold_device* device;
  const longfold_score_options* scores;
  const longfold_tensor* mask;
  const int64_t* kv_lengths;
  size_t kv_length_count;
  bool causal;
  int64_t window; /* Zero for none. */
} longfold_attention_options;
#define LONGFOLD_ATTENTION_OPTIONS_INIT \
  {sizeof(longfold_attention_options), "bhsd", NULL, NULL, NULL, NULL, 0, false, 0}

longfold_status longfold_attention(const longfold_tensor* queries, const longfold_tensor* keys,
                                   const longfold_tensor* values, const longfold_attention_options* options,
                                   longfold_tensor** out, longfold_tensor** lse);
longfold_status longfold_merge(size_t count, longfold_tensor* const* outs, longfold_tensor* const* lses,
                               longfold_tensor** out, longfold_tensor** lse);

/* Attention over the caller's own pools and block tables, as in longfold/paged.h. */

typedef struct longfold_paged_kernels longfold_paged_kernels;

typedef struct {
  size_t size;
  const char* keys;
  const char* values;
  const longfold_device* device;
  int32_t kv_heads;
  int32_t head_dim;
  int32_t value_dim; /* Zero for `head_dim`. */
  longfold_dtype dtype;
  uint64_t seed;
} longfold_paged_options;
#define LONGFOLD_PAGED_OPTIONS_INIT {sizeof(longfold_paged_options), "int4", "int4", NULL, 0, 0, 0, LONGFOLD_F16, 0}

/* The calls write to the elements of the pools, `out`, `lse` and the workspace. Only their handles are const. */
typedef struct {
  size_t size;
  const longfold_tensor* pages;
  const longfold_tensor* block_table;
  const longfold_tensor* lengths;
  const longfold_tensor* query_starts;
  const longfold_tensor* exact_pages; /* These two may both be NULL. */
  const longfold_tensor* exact_slots;
} longfold_paged_batch;
#define LONGFOLD_PAGED_BATCH_INIT {sizeof(longfold_paged_batch), NULL, NULL, NULL, NULL, NULL, NULL}

typedef struct {
  size_t size;
  int32_t heads;
  int64_t rows;
  int64_t row_pages;
  int64_t queries;
  int64_t prefill_tokens; /* -1 for a full row's. */
} longfold_paged_capacity;
#define LONGFOLD_PAGED_CAPACITY_INIT {sizeof(longfold_paged_capacity), 0, 0, 0, 0, -1}

typedef struct {
  size_t size;
  float scale;    /* Zero for 1 / sqrt(head_dim). */
  float softcap;  /* Zero for none. */
  int64_t window; /* Zero for none. */
  const longfold_tensor* sinks;
  const longfold_tensor* lse;
  int64_t max_queries; /* Zero for the default. */
  int64_t reuse_plan;  /* Zero or one. */
} longfold_paged_attend_options;
#define LONGFOLD_PAGED_ATTEND_OPTIONS_INIT {sizeof(longfold_paged_attend_options), 0, 0, 0, NULL, NULL, 0, 0}

longfold_status longfold_paged_create(const longfold_paged_options* options, longfold_paged_kernels** kernels);
/* Of one KV head of a page, and of an exact page. Either may be NULL. */
longfold_status longfold_paged_head_bytes(const longfold_paged_kernels* kernels, size_t* bytes, size_t* exact_bytes);
longfold_status longfold_paged_workspace_bytes(const longfold_paged_kernels* kernels,
                                               const longfold_paged_capacity* capacity, size_t* bytes);
/* Writes the name of the kernel that serves such a row, as a string of at most `size` bytes. 32 are enough. */
longfold_status longfold_paged_kernel(const longfold_paged_kernels* kernels, int32_t heads, int64_t queries,
                                      longfold_dtype dtype, char* name, size_t size);
longfold_status longfold_paged_store(const longfold_paged_kernels* kernels, const longfold_paged_batch* batch,
                                     const longfold_tensor* keys, const longfold_tensor* values);
longfold_status longfold_paged_encode(const longfold_paged_kernels* kernels, const longfold_paged_batch* batch);
longfold_status longfold_paged_attend(const longfold_paged_kernels* kernels, const longfold_paged_batch* batch,
                                      const longfold_tensor* queries, const longfold_tensor* out,
                                      const longfold_tensor* workspace, const longfold_paged_attend_options* options);
void longfold_paged_free(longfold_paged_kernels* kernels);

/* The gated delta rule. */

/* The inputs, or their gradients. `initial_state` may be NULL. */
typedef struct {
  longfold_tensor* q;
  longfold_tensor* k;
  longfold_tensor* v;
  longfold_tensor* g;
  longfold_tensor* beta;
  longfold_tensor* initial_state;
} longfold_delta_tensors;

typedef struct {
  size_t size;
  const longfold_device* device;
  float scale; /* Zero for 1 / sqrt(key_dim). */
  bool use_qk_l2norm;
  const int64_t* cu_seqlens;
  size_t cu_seqlen_count;
  bool use_beta_sigmoid;
  bool allow_neg_eigval;
  bool state_v_first;
  const longfold_tensor* cu_seqlens_tensor; /* In place of `cu_seqlens`: int32, which a CUDA GPU reads where it lies. */
  const longfold_tensor* a_log;             /* Unless NULL, g becomes -exp(a_log) * softplus(g + dt_bias). */
  const longfold_tensor* dt_bias;           /* May be NULL. */
  longfold_tensor** a_log_gradient;         /* Unless NULL, the backward call gives the gradients of those two. */
  longfold_tensor** dt_bias_gradient;
} longfold_delta_options;
#define LONGFOLD_DELTA_OPTIONS_INIT \
  {sizeof(longfold_delta_options), NULL, 0, false, NULL, 0, false, false, false, NULL, NULL, NULL, NULL, NULL}

/* `final_state` may be NULL, as may its gradient. */
longfold_status longfold_gated_delta_rule(const longfold_delta_tensors* inputs, const longfold_delta_options* options,
                                          longfold_tensor** out, longfold_tensor** final_state);
longfold_status longfold_gated_delta_rule_backward(const longfold_delta_tensors* inputs,
                                                   const longfold_delta_options* options,
                                                   const longfold_tensor* out_gradient,
                                                   const longfold_tensor* final_state_gradient,
                                                   longfold_delta_tensors* gradients);

#ifdef __cplusplus
}
#endif
/* NOLINTEND */

#endif
