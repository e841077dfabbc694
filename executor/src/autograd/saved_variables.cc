#include "executor/src/autograd/saved_variables.h"

#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/generated/Functions.h>

#include <atomic>
#include <typeindex>
#include <unordered_map>
#include <vector>

namespace pipeloom::internal {
namespace {

using torch::autograd::Node;
using torch::autograd::SavedVariable;
using SavedList = std::vector<SavedVariable>;

struct SavedMember {
  template <typename Type>
  constexpr explicit SavedMember(SavedVariable Type::* member)
      : type(&typeid(Type)), one(static_cast<SavedVariable Node::*>(member)) {}
  template <typename Type>
  constexpr explicit SavedMember(SavedList Type::* member)
      : type(&typeid(Type)), many(static_cast<SavedList Node::*>(member)) {}

  const std::type_info* type;
  SavedVariable Node::* one = nullptr;
  SavedList Node::* many = nullptr;
};

#define PIPELOOM_SAVED(Type, member) \
  SavedMember(&torch::autograd::generated::Type::member),
constexpr SavedMember kSavedMembers[] = {
#include <saved_variables.inc>
};
#undef PIPELOOM_SAVED

const auto& MembersByType() {
  static const auto* const table = [] {
    auto* made = new std::unordered_multimap<std::type_index, SavedMember>;
    for (const SavedMember& each : kSavedMembers)
      made->emplace(*each.type, each);
    return made;
  }();
  return *table;
}

std::atomic<SavedList* (*)(Node&)> find_python_saved = nullptr;

}  // namespace

void FindPythonSavedWith(SavedList* (*find)(Node&)) {
  find_python_saved = find;
}

bool ForEachSaved(Node& node, SavedVisitor visit) {
  const auto visit_all = [&](SavedList* list) {
    if (list == nullptr) return false;
    for (SavedVariable& each : *list) visit(each, node);
    return true;
  };
  if (IsBuiltIn(node)) {
    for (auto [at, end] = MembersByType().equal_range(typeid(node)); at != end;
         ++at) {
      const SavedMember& member = at->second;
      if (member.one != nullptr) visit(node.*member.one, node);
      if (member.many != nullptr) visit_all(&(node.*member.many));
    }
    return true;
  }
  if (auto* own = dynamic_cast<SavingNode*>(&node))
    return visit_all(&own->saved);
  // That of an in-place edit of a view wraps another.
  if (auto* edit = dynamic_cast<torch::autograd::CopySlices*>(&node))
    return edit->fn && ForEachSaved(*edit->fn, visit);
  const auto find = find_python_saved.load();
  return find != nullptr && visit_all(find(node));
}

}  // namespace pipeloom::internal
