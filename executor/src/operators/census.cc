#include "executor/src/operators/census.h"

#include <memory>
#include <string_view>
#include <utility>

#include "absl/hash/hash.h"

namespace pipeloom::internal {
namespace {

thread_local Census* current_census = nullptr;

}  // namespace

Census::Scope::Scope(Census& census)
    : callback_(at::RecordScope::FUNCTION,
                at::RecordFunctionCallback(
                    [](const at::RecordFunction& call)
                        -> std::unique_ptr<at::ObserverContext> {
                      if (current_census != nullptr) {
                        current_census->names_.insert(
                            absl::HashOf(std::string_view(call.name())));
                      }
                      return nullptr;
                    })),
      outer_(std::exchange(current_census, &census)) {}

Census::Scope::~Scope() { current_census = outer_; }

}  // namespace pipeloom::internal
