// A backend that only says how it was called. Like NCCL, it returns no Work from a synchronous collective.

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/distributed/c10d/FakeProcessGroup.hpp>
#include <torch/csrc/utils/pybind.h>

namespace {

using namespace c10d;
using at::Tensor;
using Result = c10::intrusive_ptr<Work>;
using Sizes = std::vector<int64_t>;
using Tensors = std::vector<Tensor>;

std::vector<std::string> calls;

template <typename... Facts>
Result note(bool is_async, const char* name, const Tensors& tensors, const Facts&... facts) {
  std::ostringstream call;
  call << name << " async=" << is_async << " gil=" << PyGILState_Check();
  for (const auto& tensor : tensors) call << " tensor=" << tensor.numel();
  ((call << " " << facts), ...);
  auto keys = c10::impl::tls_local_dispatch_key_set();
  call << " " << keys.included_ << " " << keys.excluded_ << " grad=" << at::GradMode::is_enabled();
  calls.push_back(call.str());
  return is_async ? Result(c10::make_intrusive<FakeWork>()) : Result();
}

std::string of(const ReduceOp& op) {
  return c10::str("op=", int(op.op_), op.supplement_ ? "+factor" : "");
}

struct Stub : Backend {
  Stub() : Backend(0, 4) {}

  Result allreduce(Tensors& tensors, const AllreduceOptions& o) override {
    return note(o.asyncOp, "allreduce", tensors, o.timeout.count(), of(o.reduceOp));
  }
  Result broadcast(Tensors& tensors, const BroadcastOptions& o) override {
    return note(o.asyncOp, "broadcast", tensors, o.timeout.count(), o.rootRank, o.rootTensor);
  }
  Result reduce(Tensors& tensors, const ReduceOptions& o) override {
    return note(o.asyncOp, "reduce", tensors, o.timeout.count(), of(o.reduceOp), o.rootRank, o.rootTensor);
  }
  Result _allgather_base(Tensor& output, Tensor& input, const AllgatherOptions& o) override {
    return note(o.asyncOp, "allgather", {output, input}, o.timeout.count());
  }
  Result _reduce_scatter_base(Tensor& output, Tensor& input, const ReduceScatterOptions& o) override {
    return note(o.asyncOp, "reduce_scatter", {output, input}, o.timeout.count(), of(o.reduceOp));
  }
  Result alltoall_base(Tensor& output, Tensor& input, Sizes& outputs, Sizes& inputs, const AllToAllOptions& o) override {
    return note(o.asyncOp, "alltoall", {output, input}, o.timeout.count(), c10::Join(",", outputs), c10::Join(",", inputs));
  }
  Result send(Tensors& tensors, int peer, int tag) override { return note(true, "send", tensors, peer, tag); }
  Result recv(Tensors& tensors, int peer, int tag) override { return note(true, "recv", tensors, peer, tag); }
};

}  // namespace

PYBIND11_MODULE(backend_stub, module) {
  module.def("make", [] { return c10::intrusive_ptr<Backend>(c10::make_intrusive<Stub>()); });
  module.def("calls", [] { return calls; });
}
