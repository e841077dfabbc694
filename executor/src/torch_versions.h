// All that differs in C++ between the releases of PyTorch, 2.10 to 2.14.

#ifndef PIPELOOM_EXECUTOR_SRC_TORCH_VERSIONS_H_
#define PIPELOOM_EXECUTOR_SRC_TORCH_VERSIONS_H_

#include <c10/core/Stream.h>
#include <c10/util/intrusive_ptr.h>
#include <torch/headeronly/version.h>

#include <memory>
#include <optional>
#include <utility>

#define PIPELOOM_TORCH_SINCE(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

namespace pipeloom::internal {

// How autograd owns a node of the class `T`, and how to make one.
#if PIPELOOM_TORCH_SINCE(2, 13)
template <typename T>
using NodeRef = c10::intrusive_ptr<T>;

template <typename T, typename... Args>
NodeRef<T> MakeNode(Args&&... args) {
  return c10::make_intrusive<T>(std::forward<Args>(args)...);
}
#else
template <typename T>
using NodeRef = std::shared_ptr<T>;

template <typename T, typename... Args>
NodeRef<T> MakeNode(Args&&... args) {
  return std::make_shared<T>(std::forward<Args>(args)...);
}
#endif

// The driver's handle for `stream`, if this libtorch can be asked for it.
inline std::optional<void*> NativeHandle([[maybe_unused]] c10::Stream stream) {
#if PIPELOOM_TORCH_SINCE(2, 11)
  return stream.native_handle();
#else
  return std::nullopt;
#endif
}

}  // namespace pipeloom::internal

#undef PIPELOOM_TORCH_SINCE

#endif  // PIPELOOM_EXECUTOR_SRC_TORCH_VERSIONS_H_
