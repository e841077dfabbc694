#include "schedules/src/patterns/expression.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace pipeloom {
namespace {

constexpr int64_t kLargest = int64_t{1} << 31;
constexpr int kMaxDepth = 64;

struct Operator {
  std::string_view symbol;
  int precedence;
};

// A symbol comes before any that is a prefix of it.
constexpr Operator kOperators[] = {
    {"||", 1}, {"&&", 2}, {"==", 3}, {"!=", 3}, {"<=", 4}, {">=", 4}, {"<", 4},
    {">", 4},  {"+", 5},  {"-", 5},  {"*", 6},  {"/", 6},  {"%", 6}};

int64_t Apply(std::string_view symbol, int64_t a, int64_t b) {
  if (symbol == "+") return a + b;
  if (symbol == "-") return a - b;
  if (symbol == "*") return a * b;
  if (symbol == "/" || symbol == "%") {
    const int64_t remainder = ((a % b) + b) % b;
    return symbol == "%" ? remainder : (a - remainder) / b;
  }
  if (symbol == "||") return a != 0 || b != 0;
  if (symbol == "&&") return a != 0 && b != 0;
  if (symbol == "==") return a == b;
  if (symbol == "!=") return a != b;
  if (symbol == "<=") return a <= b;
  if (symbol == ">=") return a >= b;
  return symbol == "<" ? a < b : a > b;
}

// Evaluates as it parses. A part that is not `live`, such as the branch that a
// condition rules out, is parsed only. The first error ends the input.
class Evaluator {
 public:
  Evaluator(const Expression& expression, const Variables& variables)
      : expression_(expression),
        variables_(variables),
        rest_(expression.text) {}

  absl::StatusOr<int64_t> Run(bool live) {
    const int64_t value = Conditional(live);
    if (!Peek().empty()) Fail(rest_, "expected an operator or the line's end");
    if (!status_.ok()) return status_;
    return value;
  }

 private:
  int64_t Conditional(bool live) {
    if (++depth_ > kMaxDepth) return Fail(rest_, "this is nested too deeply");
    int64_t value = Binary(1, live);
    if (Take("?")) {
      const int64_t then = Conditional(live && value != 0);
      Expect(":");
      const int64_t otherwise = Conditional(live && value == 0);
      value = value != 0 ? then : otherwise;
    }
    --depth_;
    return value;
  }

  int64_t Binary(int precedence, bool live) {
    int64_t left = Operand(live);
    while (true) {
      const std::string_view at = Peek();
      const auto* found = std::ranges::find_if(
          kOperators,
          [&](const Operator& o) { return at.starts_with(o.symbol); });
      if (found == std::end(kOperators) || found->precedence < precedence) {
        return left;
      }
      const std::string_view symbol = found->symbol;
      Take(symbol);
      const bool decided = symbol == (left != 0 ? "||" : "&&");
      const int64_t right = Binary(found->precedence + 1, live && !decided);
      if (!live) continue;
      if (right == 0 && (symbol == "/" || symbol == "%")) {
        return Fail(at, "division by zero");
      }
      left = Apply(symbol, left, right);
      if (std::abs(left) > kLargest) return Fail(at, "the result is too large");
    }
  }

  int64_t Operand(bool live) {
    const std::string_view at = Peek();
    if (Take("-") || Take("!")) {
      if (++depth_ > kMaxDepth) return Fail(at, "this is nested too deeply");
      const int64_t value = Operand(live);
      --depth_;
      return at.front() == '-' ? -value : static_cast<int64_t>(value == 0);
    }
    if (Take("(")) {
      const int64_t value = Conditional(live);
      Expect(")");
      return value;
    }
    const auto end = std::ranges::find_if_not(
        at, [](char c) { return absl::ascii_isalnum(c) || c == '_'; });
    const std::string_view word = at.substr(0, end - at.begin());
    rest_.remove_prefix(word.size());
    if (word.empty()) return Fail(at, "expected a number, a name or '('");
    if (absl::ascii_isdigit(word.front())) return Number(word);
    if (word == "min" || word == "max") {
      Expect("(");
      const int64_t a = Conditional(live);
      Expect(",");
      const int64_t b = Conditional(live);
      Expect(")");
      return word == "min" ? std::min(a, b) : std::max(a, b);
    }
    if (const auto found = variables_.find(word); found != variables_.end()) {
      return found->second;
    }
    const auto name = [](std::string* out, const auto& variable) {
      out->append(variable.first);
    };
    return Fail(at, absl::StrCat("unknown name \"", std::string(word),
                                 "\"; this line may use ",
                                 absl::StrJoin(variables_, ", ", name)));
  }

  int64_t Number(std::string_view word) {
    int64_t value = 0;
    for (char c : word) {
      if (!absl::ascii_isdigit(c)) {
        return Fail(word, "expected a whole number; write a product as 2*p");
      }
      value = (10 * value) + (c - '0');
      if (value > kLargest) return Fail(word, "the number is too large");
    }
    return value;
  }

  std::string_view Peek() {
    while (!rest_.empty() && absl::ascii_isspace(rest_.front())) {
      rest_.remove_prefix(1);
    }
    return rest_;
  }

  bool Take(std::string_view symbol) {
    if (!Peek().starts_with(symbol)) return false;
    rest_.remove_prefix(symbol.size());
    return true;
  }

  void Expect(const char* symbol) {
    if (!Take(symbol)) Fail(rest_, absl::StrCat("expected '", symbol, "'"));
  }

  // `at` points into the text.
  int64_t Fail(std::string_view at, const std::string& message) {
    status_.Update(absl::InvalidArgumentError(
        absl::StrCat(expression_.place, ":",
                     expression_.column + (at.data() - expression_.text.data()),
                     ": ", message)));
    rest_.remove_prefix(rest_.size());
    return 0;
  }

  const Expression& expression_;
  const Variables& variables_;
  std::string_view rest_;
  int depth_ = 0;
  absl::Status status_;
};

}  // namespace

absl::Status Expression::Check(const Variables& variables) const {
  return Evaluator(*this, variables).Run(/*live=*/false).status();
}

absl::StatusOr<int64_t> Expression::Evaluate(const Variables& variables) const {
  return Evaluator(*this, variables).Run(/*live=*/true);
}

}  // namespace pipeloom
