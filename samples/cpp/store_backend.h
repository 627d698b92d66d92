// A slow but real c10d backend for CPU tensors, over a key-value store. LibTorch ships no headers for Gloo.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

class StoreBackend : public c10d::Backend {
 public:
  StoreBackend(c10::intrusive_ptr<c10d::Store> store, int rank, int size)
      : Backend(rank, size), store_(std::move(store)) {}

  // Always a sum.
  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& tensors, const c10d::AllreduceOptions&) override {
    const at::NoGradGuard no_grad;
    publish(tensors.at(0));
    tensors[0].zero_();
    for (int rank = 0; rank < getSize(); ++rank) tensors[0].add_(fetch(rank, tensors[0]));
    return c10::make_intrusive<Finished>(tensors);
  }

  c10::intrusive_ptr<c10d::Work> broadcast(std::vector<at::Tensor>& tensors,
                                           const c10d::BroadcastOptions& options) override {
    const at::NoGradGuard no_grad;
    publish(tensors.at(0));
    tensors[0].copy_(fetch(static_cast<int>(options.rootRank), tensors[0]));
    return c10::make_intrusive<Finished>(tensors);
  }

 private:
  class Finished : public c10d::Work {
   public:
    explicit Finished(const std::vector<at::Tensor>& result) {
      future_->markCompleted(result);
      finish();
    }
    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

   private:
    c10::intrusive_ptr<c10::ivalue::Future> future_ =
        c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  };

  std::string key_of(int rank) const { return std::to_string(calls_) + "/" + std::to_string(rank); }

  void publish(const at::Tensor& tensor) {
    ++calls_;
    const at::Tensor dense = tensor.contiguous();
    const auto* bytes = static_cast<const uint8_t*>(dense.const_data_ptr());
    store_->set(key_of(getRank()), std::vector<uint8_t>(bytes, bytes + dense.nbytes()));
  }

  at::Tensor fetch(int rank, const at::Tensor& like) {
    std::vector<uint8_t> bytes = store_->get(key_of(rank));
    TORCH_CHECK(bytes.size() == like.nbytes(), "rank ", rank, " sent a tensor of another size");
    return at::from_blob(bytes.data(), like.sizes(), like.options()).clone();
  }

  c10::intrusive_ptr<c10d::Store> store_;
  int calls_ = 0;
};
