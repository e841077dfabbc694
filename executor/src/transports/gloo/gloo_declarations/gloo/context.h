// libtorch holds Gloo but ships none of its headers, five of which
// ProcessGroupGloo.hpp includes. These declarations let that header parse. Only
// gloo.cc sees them, and it makes and calls none of these types.

#ifndef PIPELOOM_EXECUTOR_SRC_TRANSPORTS_GLOO_GLOO_DECLARATIONS_GLOO_CONTEXT_H_
#define PIPELOOM_EXECUTOR_SRC_TRANSPORTS_GLOO_GLOO_DECLARATIONS_GLOO_CONTEXT_H_

#include <chrono>
#include <string>
#include <vector>

namespace gloo {

class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);
};

namespace transport {
class Device;
class UnboundBuffer;
}  // namespace transport

namespace rendezvous {
class Store {
 public:
  virtual ~Store();
  virtual void set(const std::string& key, const std::vector<char>& value) = 0;
  virtual std::vector<char> get(const std::string& key) = 0;
  virtual void wait(const std::vector<std::string>& keys) = 0;
  virtual void wait(const std::vector<std::string>& keys,
                    const std::chrono::milliseconds& timeout) = 0;
};
}  // namespace rendezvous

}  // namespace gloo

#endif  // PIPELOOM_EXECUTOR_SRC_TRANSPORTS_GLOO_GLOO_DECLARATIONS_GLOO_CONTEXT_H_
