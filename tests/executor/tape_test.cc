#include "pipeloom/executor/tape.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <ATen/record_function.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <functional>
#include <memory>
#include <random>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tests/support/environment.h"
#include "tests/torch_support/tensors.h"

namespace pipeloom {
namespace {

using at::Tensor;
using test::Near;
using testing::HasSubstr;
using testing::ThrowsMessage;
using torch::autograd::AutogradContext;
using torch::autograd::Function;

constexpr int kSize = 4;
constexpr int kMicrobatches = 3;

Tensor Random() { return at::randn({kSize, kSize}, at::kDouble); }
Tensor Weight() { return Random().requires_grad_(); }

struct OpaqueProduct : Function<OpaqueProduct> {
  static Tensor forward(AutogradContext* context, const Tensor& a,
                        const Tensor& b) {
    context->save_for_backward({a, b});
    return a.mm(b);
  }
  static Tensors backward(AutogradContext* context, Tensors gradients) {
    const Tensors saved = context->get_saved_variables();
    return {gradients[0].mm(saved[1].t()), saved[0].t().mm(gradients[0])};
  }
};

struct DropGradient : Function<DropGradient> {
  static Tensor forward(AutogradContext* /*context*/, const Tensor& x) {
    return x.clone();
  }
  static Tensors backward(AutogradContext* /*context*/,
                          const Tensors& /*gradients*/) {
    return {Tensor()};
  }
};

// A reentrant checkpoint of tanh(x * hidden), where autograd sees only x.
struct Reentrant : Function<Reentrant> {
  static Tensor forward(AutogradContext* context, const Tensor& x,
                        const Tensor* hidden) {
    context->save_for_backward({x});
    context->saved_data["hidden"] = *hidden;
    return x.mm(*hidden).tanh();
  }
  static Tensors backward(AutogradContext* context, Tensors gradients) {
    const at::AutoGradMode grad_mode(true);
    const Tensor x = context->get_saved_variables()[0].detach();
    x.requires_grad_();
    x.mm(context->saved_data["hidden"].toTensor())
        .tanh()
        .backward(gradients[0]);
    return {x.grad(), Tensor()};
  }
};

class Autocast {
 public:
  explicit Autocast(bool enabled) {
    at::autocast::set_autocast_enabled(at::kCPU, enabled);
  }
  ~Autocast() {
    at::autocast::set_autocast_enabled(at::kCPU, false);
    at::autocast::clear_cache();
  }
};

// Takes three inputs and four weights, all square. The last weight is frozen.
using Model = std::function<Tensors(const Tensors& x, const Tensors& w)>;

enum class Mode { kAutograd, kWhole, kSplit };

struct Setting {
  int seed = 0;
  bool watch = true;
  bool autocast = false;
  // False if the model's backward adds to its weights on its own.
  bool defers = true;
  // The output that gets no gradient, if any.
  int ignored_output = -1;
};

// Runs every forward, then every backward. Returns the gradients of all the
// inputs and then those of the weights.
Tensors Gradients(const Model& model, Mode mode, const Setting& setting) {
  at::manual_seed(setting.seed);
  const at::ScalarType dtype = setting.autocast ? at::kFloat : at::kDouble;
  Tensors w;
  for (int i = 0; i < 4; ++i)
    w.push_back(Random().to(dtype).requires_grad_(i < 3));

  std::vector<Tape> tapes(kMicrobatches);
  std::vector<Tensors> leaves(kMicrobatches);
  std::vector<Tensors> outputs;
  {
    const Autocast autocast(setting.autocast);
    for (int m = 0; m < kMicrobatches; ++m) {
      Tensors x;
      for (int i = 0; i < 3; ++i) {
        x.push_back(Random().to(dtype));
        if (!setting.watch) continue;
        leaves[m].push_back(x[i].requires_grad_());
        x[i] = mode == Mode::kAutograd ? x[i].clone() : tapes[m].Watch(x[i]);
      }
      outputs.push_back(model(x, w));
      tapes[m].SetOutputs(outputs.back());
    }
  }

  Tensors result;
  for (int m = 0; m < kMicrobatches; ++m) {
    Tensors gradients;
    Tensors roots;
    Tensors root_gradients;
    for (const Tensor& output : outputs[m]) {
      const bool used =
          output.defined() && gradients.size() != setting.ignored_output;
      gradients.push_back(used ? at::randn(output.sizes()).to(output.dtype())
                               : Tensor());
      if (!used || !output.requires_grad()) continue;
      roots.push_back(output);
      root_gradients.push_back(gradients.back());
    }
    Tensors inputs;
    if (mode == Mode::kAutograd) {
      if (!roots.empty()) torch::autograd::backward(roots, root_gradients);
      for (const Tensor& leaf : leaves[m]) inputs.push_back(leaf.grad());
    } else {
      inputs = mode == Mode::kWhole ? tapes[m].Backward(gradients)
                                    : tapes[m].BackwardInput(gradients);
    }
    result.insert(result.end(), inputs.begin(), inputs.end());
    // Plain autograd may adopt a view that it shares with another gradient.
    for (const Tensor& weight : w) {
      if (mode == Mode::kAutograd && weight.grad().defined()) {
        weight.mutable_grad() = weight.grad().clone();
      }
    }
  }
  if (mode == Mode::kSplit) {
    for (const Tensor& weight : w) {
      EXPECT_FALSE(setting.defers && weight.grad().defined());
    }
    for (Tape& tape : tapes) tape.BackwardWeight();
  }
  for (const Tensor& weight : w) result.push_back(weight.grad());
  return result;
}

void ExpectMatchesAutograd(const Model& model, const Setting& setting = {}) {
  const Tensors expected = Gradients(model, Mode::kAutograd, setting);
  for (const Mode mode : {Mode::kWhole, Mode::kSplit}) {
    const Tensors actual = Gradients(model, mode, setting);
    ASSERT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_TRUE(Near(actual[i], expected[i], 1e-9))
          << "gradient " << i << (mode == Mode::kSplit ? ", split" : ", whole");
    }
  }
}

Tensor Block(const Tensor& x, const Tensors& w) {
  const Tensor normed = at::layer_norm(x, {kSize}, w[2][0], w[2][1]);
  return x + at::linear(at::gelu(at::linear(normed, w[0], w[2][2])), w[1]);
}

#define MODEL(...)                      \
  []([[maybe_unused]] const Tensors& x, \
     [[maybe_unused]] const Tensors& w) -> Tensors { __VA_ARGS__; }

TEST(TapeTest, MatchesAutograd) {
  const std::pair<std::string_view, Model> cases[] = {
      {"block", MODEL(return {Block(x[0], w)})},
      {"no weights", MODEL(return {x[0].relu()})},
      {"no outputs", MODEL(return {})},
      {"frozen", MODEL(return {x[0].mm(w[3]).tanh().mm(w[0])})},
      {"only the bias trains", MODEL(return {at::linear(x[0], w[3], w[0][0])})},
      {"reused", MODEL(return {x[0].mm(w[0]).tanh().mm(w[0]) * w[0]})},
      {"derived", MODEL(const Tensor v = w[0].mm(w[1]).tanh();
                        return {v.mm(x[0]).mm(v), v})},
      {"input as the bias", MODEL(return {at::addmm(x[0], w[0], w[1])})},
      {"odd outputs",
       MODEL(const Tensor y = x[0].mm(w[0]); return {
           y, x[1], Tensor(), w[1], y, y.detach(), w[3], y.argmax(), y.t()})},
      {"several results",
       MODEL(const Tensors a = w[0].chunk(2); const Tensors b = x[0].chunk(2);
             return {a[0] * b[1], b[0].mm(a[1].t())})},
      {"sum", MODEL(return {x[0].sum() * w[0]})},
      {"in place", MODEL(return {x[0].add_(w[0]).relu_().mm(w[1])})},
      {"product in place", MODEL(return {x[0].addmm_(x[1], w[0])})},
      {"view in place",
       MODEL(x[0][1].mul_(w[0][0]); x[0][2].add_(x[1].mm(w[1])[0]);
             return {x[0].mm(w[2])})},
      {"product into a view",
       MODEL(x[0].narrow(0, 0, 2).addmm_(w[0].narrow(0, 0, 2), x[1].mm(w[1]));
             return {x[0]})},
      {"input into a weight's copy",
       MODEL(const Tensor y = w[0].clone(); y[0].copy_(x[0][0]); return {y})},
      {"vectors", MODEL(return {w[0].mv(x[0][0]), x[1].mv(w[1][0]),
                                at::addmv(w[2][0], w[0], x[2][0])})},
      {"batches", MODEL(const Tensor v = w[0].unsqueeze(0); return {
                      at::baddbmm(w[1], v, x[0].unsqueeze(0).bmm(v))})},
      {"convolution",
       MODEL(return {
           at::conv1d(x[0].view({1, 2, 8}), w[0].view({4, 2, 2}), w[1][0])})},
      {"scaled", MODEL(return {at::addmm(w[0][0], x[0], w[1].t(), 2, -3),
                               at::addmm(w[2], w[0].t(), w[0], 0, 5)})},
      {"embedding",
       MODEL(const Tensor rows = at::tensor({3, 0, 3, 1}); return {
           at::embedding(w[0], rows.view({2, 2})), at::embedding(w[0], rows[0]),
           at::embedding(w[0].t(), rows),
           at::embedding(w[1], rows, /*padding_idx=*/3),
           at::embedding(w[2], rows, -1, true)})},
      {"custom", MODEL(return {OpaqueProduct::apply(x[0].mm(w[0]), w[0])})},
      {"dropped gradient",
       MODEL(return {DropGradient::apply(
           x[0].mm(OpaqueProduct::apply(w[0], w[1])) + w[2])})},
  };
  for (const auto& [name, model] : cases) {
    SCOPED_TRACE(name);
    ExpectMatchesAutograd(model);
    ExpectMatchesAutograd(model, {.watch = false});
    ExpectMatchesAutograd(model, {.ignored_output = 0});
  }
}

TEST(TapeTest, SharesAutocastsCachedWeights) {
  ExpectMatchesAutograd(
      [](const Tensors& x, const Tensors& w) -> Tensors {
        const Tensor y = Block(x[0], w).mm(w[0]);
        EXPECT_EQ(y.scalar_type(), at::kBFloat16);
        return {y};
      },
      {.autocast = true});
}

TEST(TapeTest, RunsAReentrantBackward) {
  ExpectMatchesAutograd(
      MODEL(return {Reentrant::apply(x[0].mm(w[0]), &w[1]).mm(w[2]),
                    Reentrant::apply(x[1], &x[0])}),
      {.defers = false});
}

TEST(TapeTest, RefusesAnInputGradientThatComesTooLate) {
  Tape tape;
  const Tensor x = tape.Watch(Random());
  tape.SetOutputs({Reentrant::apply(Weight(), &x)});
  tape.BackwardInput({Random()});
  EXPECT_THAT([&] { tape.BackwardWeight(); },
              ThrowsMessage<c10::Error>(HasSubstr("as an argument")));
}

Tensors RandomModel(int seed, const Tensors& x, const Tensors& w) {
  std::mt19937 random(seed);
  Tensors pool = x;
  pool.insert(pool.end(), w.begin(), w.end());
  const auto pick = [&] { return pool[random() % pool.size()]; };
  const auto apply = [&](const Tensor& a, const Tensor& b, const Tensor& c) {
    // Every other graph is of built-in nodes alone, and so bypasses the engine.
    switch (random() % (seed % 2 == 0 ? 8 : 12)) {
      case 0:
        return a.mm(b) / kSize;
      case 1:
        return at::addmm(a[0], b, c).tanh();
      case 2:
        return a + b[1];
      case 3:
        return (a * b).sin();
      case 4:
        return at::layer_norm(a, {kSize}, b[0], c[0], /*eps=*/0.5);
      case 5:
        return at::cat({a.chunk(2)[1], b.chunk(2)[0]});
      case 6:
        return a.detach() + b.t();
      case 7:
        return a.view({2, 8}).view_as(b) + b.t().t();
      case 8: {
        const Tensor y = a.mm(b);
        y[1].mul_(c[0]);
        return y.tanh();
      }
      case 9: {
        const Tensor y = a.mm(b);
        if (y.requires_grad()) {
          y.register_hook(
              [](const Tensor& g) { return g.defined() ? g / 2 : g; });
        }
        return y;
      }
      case 10:
        return DropGradient::apply(a) + b;
      default:
        return OpaqueProduct::apply(a, b).tanh();
    }
  };
  for (int i = 1 + random() % 16; i > 0; --i) {
    const Tensors in = {pick(), pick(), pick()};
    pool.push_back(apply(in[0], in[1], in[2]));
  }
  Tensors outputs = {pool.back()};
  for (int i = random() % 4; i > 0; --i) outputs.push_back(pick());
  return outputs;
}

TEST(TapeTest, MatchesAutogradOnRandomGraphs) {
  for (int seed = 0; seed < test::Seeds(200); ++seed) {
    SCOPED_TRACE(seed);
    ExpectMatchesAutograd(
        [&](const Tensors& x, const Tensors& w) {
          return RandomModel(seed, x, w);
        },
        {.seed = seed, .watch = seed % 7 != 0, .ignored_output = seed % 5});
  }
}

struct DoublingHook : torch::autograd::FunctionPreHook {
  explicit DoublingHook(int* calls) : calls(calls) {}
  Tensors operator()(const Tensors& gradients) override {
    ++*calls;
    return {gradients[0] * 2};
  }
  int* calls;
};

TEST(TapeTest, FiresEachHookOnce) {
  int calls = 0;
  Tensors retained;
  const auto doubling = [&](const Tensor& gradient) {
    ++calls;
    return gradient * 2;
  };
  ExpectMatchesAutograd([&](const Tensors& x, const Tensors& w) -> Tensors {
    x[0].register_hook(doubling);
    const Tensor v = w[0].t();
    v.register_hook(doubling);
    const Tensor y = x[0].mm(v);
    y.register_hook(doubling);
    y.retain_grad();
    retained.push_back(y);
    y.grad_fn()->add_pre_hook(std::make_unique<DoublingHook>(&calls));
    const Tensor z = y.mm(w[1]);
    z.grad_fn()->add_post_hook(
        std::make_unique<torch::autograd::utils::LambdaPostHook>(
            [&](const Tensors& out, const Tensors& /*in*/) -> Tensors {
              ++calls;
              return {out[0] + out[1], out[1] * 3};
            }));
    return {z};
  });
  EXPECT_EQ(calls, 5 * 3 * kMicrobatches);
  EXPECT_TRUE(Near(retained.back().grad(), retained[kMicrobatches - 1].grad()));
}

TEST(TapeTest, FiresAHookOnAWeightAlone) {
  const Tensor w = Weight();
  w.register_hook([](const Tensor& gradient) { return gradient * 0 + 7; });
  Tape tape;
  tape.SetOutputs({tape.Watch(Random()).mm(w)});
  tape.BackwardInput({Random()});
  tape.BackwardWeight();
  EXPECT_TRUE(Near(w.grad(), at::full_like(w, 7)));
}

// Returns how often `body` calls the operator `name`.
int CountCalls(std::string_view name, const std::function<void()>& body) {
  static int count;
  static std::string_view counted;
  count = 0;
  counted = name;
  const auto handle = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& f) -> std::unique_ptr<at::ObserverContext> {
        count += f.name() == counted;
        return nullptr;
      }));
  body();
  at::removeCallback(handle);
  return count;
}

TEST(TapeTest, EachHalfDoesOnlyItsOwnProducts) {
  Tape tape;
  tape.SetOutputs(
      {Block(tape.Watch(Random()), {Weight(), Weight(), Weight()})});
  EXPECT_EQ(CountCalls("aten::mm", [&] { tape.BackwardInput({Random()}); }), 2);
  EXPECT_EQ(CountCalls("aten::mm", [&] { tape.BackwardWeight(); }), 2);
}

TEST(TapeTest, SumsMicrobatchesToTheSameBitsAsAutograd) {
  const Tensors ours = {Weight(), Weight(),
                        Random()[0].clone().requires_grad_()};
  Tensors theirs;
  for (const Tensor& weight : ours)
    theirs.push_back(weight.detach().clone().requires_grad_());
  const auto model = [](const Tensors& w) {
    return at::linear(at::embedding(w[0], at::tensor({1, 1, 2, 0})), w[1],
                      w[2]);
  };
  for (int microbatch = 0; microbatch < 3; ++microbatch) {
    const Tensor gradient = Random();
    Tape tape;
    tape.SetOutputs({model(ours)});
    tape.Backward({gradient});
    model(theirs).backward(gradient);
  }
  for (size_t i = 0; i < ours.size(); ++i)
    EXPECT_TRUE(ours[i].grad().equal(theirs[i].grad())) << i;
}

TEST(TapeTest, AddsToAGradientOfAnyKind) {
  for (const at::ScalarType dtype : {at::kDouble, at::kComplexDouble}) {
    const Tensor start = at::randn({kSize, kSize}, dtype);
    for (const Tensor& sum :
         {start.clone(), start.t().contiguous().t(),
          start.repeat({1, 2}).narrow(1, 0, kSize), start.to_sparse()}) {
      const Tensor x = at::randn_like(start);
      const Tensor w = at::randn_like(start).requires_grad_();
      w.mutable_grad() = sum;
      Tape tape;
      tape.SetOutputs({x.mm(w)});
      tape.Backward({start});
      EXPECT_TRUE(w.grad().to_dense().allclose(start + x.mH().mm(start)));
    }
  }
}

// Stands for a checkpoint, which recomputes on each pass that unpacks.
struct CountingHooks : torch::autograd::SavedVariableHooks {
  explicit CountingHooks(int* unpacks) : unpacks(unpacks) {}
  void call_pack_hook(const Tensor& tensor) override { data = tensor.detach(); }
  Tensor call_unpack_hook() override {
    ++*unpacks;
    return data;
  }
  int* unpacks;
  Tensor data;
};

TEST(TapeTest, UnpacksEachSavedTensorOnce) {
  Tape tape;
  const Tensor x = Random();
  const Tensor w = Weight();
  const Tensor y = tape.Watch(x).mm(w);
  auto& node =
      dynamic_cast<torch::autograd::generated::MmBackward0&>(*y.grad_fn());
  int unpacks = 0;
  node.self_.register_hooks(std::make_unique<CountingHooks>(&unpacks));
  node.mat2_.register_hooks(std::make_unique<CountingHooks>(&unpacks));
  tape.SetOutputs({y});
  const Tensor gradient = Random();
  tape.BackwardInput({gradient});
  EXPECT_EQ(unpacks, 2);
  tape.BackwardWeight();
  EXPECT_EQ(unpacks, 2);
  EXPECT_TRUE(Near(w.grad(), x.t().mm(gradient)));
}

TEST(TapeTest, KeepsOnlyWhatIsStillNeeded) {
  for (const bool abandon : {false, true}) {
    std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
    const auto track = [&](Tensor tensor) {
      storages.push_back(tensor.storage().getWeakStorageImpl());
      return tensor;
    };
    const auto alive = [&] {
      std::string flags;
      for (const auto& storage : storages)
        flags += storage.expired() ? '.' : 'x';
      return flags;
    };
    Tape tape;
    Tensor kept;
    {
      const Tensor normed = track(
          at::layer_norm(tape.Watch(track(Random())), {kSize}, Weight()[0]));
      const Tensor derived = track(Weight() + 1);
      const Tensor output = track(track(normed.mm(derived)).sin());
      tape.SetOutputs({output});
      if (!abandon) kept = output.sum();
    }
    // The input, its norm, the derived weight, the product and the output.
    EXPECT_EQ(alive(), "xxxx.");
    tape.BackwardInput({track(Random())});
    EXPECT_EQ(alive(), ".x....");
    if (abandon) {
      tape = Tape();
    } else {
      tape.BackwardWeight();
    }
    EXPECT_EQ(alive(), "......");
  }
}

TEST(TapeTest, AWeightNeverAdoptsTheCallersBuffer) {
  for (const bool split : {false, true}) {
    const Tensor positions = Weight();
    const Tensor buffer = at::empty({1, kSize, kSize}, at::kDouble);
    for (const int value : {1, 10}) {
      Tape tape;
      tape.SetOutputs(
          {tape.Watch(Random().unsqueeze(0)) + positions.unsqueeze(0)});
      buffer.fill_(value);
      if (split) {
        tape.BackwardInput({buffer});
        tape.BackwardWeight();
      } else {
        tape.Backward({buffer});
      }
    }
    EXPECT_TRUE(Near(positions.grad(), at::full_like(positions, 11)));
  }
}

TEST(TapeTest, WatchesAnythingWithoutACopy) {
  Tape tape;
  const Tensor earlier = Weight();
  const Tensor input = earlier.tanh();
  const Tensor alias = tape.Watch(input);
  EXPECT_EQ(alias.data_ptr(), input.data_ptr());
  EXPECT_FALSE(tape.Watch(Tensor()).defined());
  EXPECT_FALSE(tape.Watch(at::arange(3)).requires_grad());
  tape.SetOutputs({alias.mul_(2)});
  const Tensors gradients = tape.Backward({at::ones_like(input)});
  ASSERT_EQ(gradients.size(), 3);
  EXPECT_TRUE(Near(gradients[0], at::full_like(input, 2)));
  EXPECT_FALSE(gradients[1].defined() || gradients[2].defined());
  EXPECT_FALSE(earlier.grad().defined());
  // The edit spoilt what tanh had saved, and that does not go unnoticed.
  EXPECT_THAT([&] { input.sum().backward(); },
              ThrowsMessage<c10::Error>(HasSubstr("inplace operation")));
}

TEST(TapeTest, HandlesDeepGraphs) {
  constexpr int kDepth = 30000;
  for (const bool fail : {false, true}) {
    const Tensor w = at::ones({1, 1}, at::kDouble).requires_grad_();
    Tape tape;
    Tensor x = tape.Watch(w);
    for (int i = 0; i < kDepth; ++i) x = x.mm(w);
    tape.SetOutputs({std::exchange(x, {})});
    if (fail) {
      EXPECT_THROW(tape.BackwardInput({at::ones({3})}), c10::Error);
      continue;
    }
    EXPECT_EQ(tape.BackwardInput({at::ones_like(w)})[0].item<double>(), 1);
    tape.BackwardWeight();
    EXPECT_EQ(w.grad().item<double>(), kDepth);
  }
}

TEST(TapeTest, RefusesCallsOutOfOrder) {
  Tape tape;
  tape.SetOutputs({tape.Watch(Random()).mm(Weight())});
  EXPECT_THAT([&] { tape.BackwardWeight(); },
              ThrowsMessage<c10::Error>(HasSubstr("after its input half")));
  EXPECT_THAT([&] { tape.Backward({}); },
              ThrowsMessage<c10::Error>(HasSubstr("0 gradients for 1")));
  tape.Backward({Random()});
  EXPECT_THAT([&] { tape.BackwardInput({Random()}); },
              ThrowsMessage<c10::Error>(HasSubstr("already run")));
}

}  // namespace
}  // namespace pipeloom
