// Fills pages by a list of jobs. The grid is [job, head, side].
#include <algorithm>
#include <vector>

#include "backends/cuda/attention/operations.h"
#include "backends/cuda/attention/write_head.cuh"
#include "backends/cuda/runtime/context.h"
#include "ops/strided.h"

namespace longfold::cuda {
namespace {

constexpr int kJobsInParameters = 32;

struct ListedWrite {
  Write write;
  const Job* many_jobs;  ///< Null if they are few.
  Job few_jobs[kJobsInParameters];
};

/// Without the encoder a block needs few registers, and so more of them run at once.
template <int kPerLane, bool kEncodes>
__global__ void __launch_bounds__(writing::kThreads, kEncodes ? writing::kBlocksPerMultiprocessor<kPerLane> : 3)
    write_pages(const __grid_constant__ ListedWrite p) {
  let_later_kernels_start();
  wait_for_earlier_kernels();
  const Job job = p.many_jobs != nullptr ? p.many_jobs[blockIdx.x] : p.few_jobs[blockIdx.x];
  if (job.count == 0) return;
  if constexpr (kEncodes) {
    writing::write_head<kPerLane>(p.write, job);
  } else {
    writing::store(writing::Tokens<kPerLane>(p.write, job), job);
  }
}

void launch(Call& call, const ListedWrite& params, dim3 blocks) {
  const Launch shape = writing::launch_of(params.write, blocks);
  const int dim = writing::widest(params.write);
  if (shape.shared_bytes == 0) {
    return call.launch(dim <= 128 ? write_pages<4, false> : write_pages<kMostPerLane, false>, shape, params);
  }
  call.launch(dim <= 128 ? write_pages<4, true> : (dim <= 256 ? write_pages<8, true> : write_pages<kMostPerLane, true>),
              shape, params);
}

}  // namespace

void write_listed(Call& call, const Write& write, const Job* jobs, dim3 blocks) {
  launch(call, {write, jobs, {}}, blocks);
}

void write_jobs(Call& call, const Write& write, std::span<const Job> jobs, dim3 blocks) {
  ListedWrite params{write, nullptr, {}};
  if (jobs.size() <= kJobsInParameters) {
    std::copy(jobs.begin(), jobs.end(), params.few_jobs);
  } else {
    params.many_jobs = call.table(jobs);
  }
  launch(call, params, blocks);
}

void write(Call& call, const core::WriteCall& write) {
  const core::SideFormat& format = write.format;
  const auto side = static_cast<int>(format.side);
  Write params{};
  params.first_side = side;
  params.codecs[side] = codec_of(format);
  Transfer& transfer = params.sides[side];
  transfer = {layout_of(format.exact()), layout_of(format), 0, write.range};
  if (write.source_head_stride) transfer.source.head_stride = *write.source_head_stride;
  if (write.fault_flag != nullptr) params.fault_flag = reinterpret_cast<int*>(address_of({write.fault_flag}));

  // Only the tokens that the jobs read need to leave the host.
  std::int64_t begin = write.jobs.front().source_token;
  std::int64_t end = 0;
  for (const core::WriteJob& job : write.jobs) {
    begin = std::min(begin, job.source_token);
    end = std::max(end, job.source_token + job.count);
  }
  const std::byte* tensors[2] = {};
  const auto place = [&](int which, const Tensor& tensor) {
    const View view = call.input(core::slice(tensor, begin, end - begin));
    params.sides[which].source = layout_of(view, static_cast<int>(tensor.shape()[2]));
    tensors[which] = static_cast<const std::byte*>(view.data);
  };
  if (write.source != nullptr) place(side, *write.source);
  if (write.values != nullptr) {
    place(1, *write.values);
    params.sides[1].range = write.value_range;
    params.checks_values = true;
  }

  std::vector<Job> jobs;
  jobs.reserve(write.jobs.size());
  for (const core::WriteJob& job : write.jobs) {
    const auto first_token = [&](int which) {
      return tensors[which] + (job.source_token - begin) * params.sides[which].source.token_bytes;
    };
    const std::byte* own = write.source != nullptr ? first_token(side) : address_of(job.source_page);
    jobs.push_back(
        {address_of(job.target), {own, write.values != nullptr ? first_token(1) : own}, job.slot, job.count});
  }
  write_jobs(call, params, jobs, dim3(jobs.size(), write.heads));
}

}  // namespace longfold::cuda
