#include "executor/src/loss/returned_metrics.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <ranges>
#include <utility>

#include "absl/hash/hash.h"
#include "executor/src/loss/weigher.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

// Their quotients would take too long, and fit too often by chance.
constexpr size_t kMostItems = 32;
// The key of a 0 that no tensor has given.
constexpr uint64_t kStandIn = 0;

std::optional<Reading> ReadingOf(const at::Tensor& number,
                                 const OpWatch& watch) {
  std::optional<LossShape> shape = watch.ShapeOf(number);
  if (!shape) return std::nullopt;
  // Any mean of a constant is that constant.
  if (watch.IsConstantOfStage(number)) return Reading{{.means = {MeanTerm()}}};
  return Reading{*std::move(shape), watch.DivisionOf(number)};
}

// A share is often given in per cent, and a count kept from being 0.
bool MayComeFrom(double value, double share) {
  return std::ranges::any_of(std::array{1, 100}, [&](double scale) {
    return std::abs(value - scale * share) <= 1e-6 * std::abs(value);
  });
}

// What the host may have divided a sum by.
std::map<uint64_t, Reading> HostDivisors(const OpWatch& watch,
                                         const Batch& batch) {
  std::map<uint64_t, Reading> all;
  const auto add = [&](uint64_t key, double count, bool is_read) {
    if (count <= 0) return;
    all[key] = {{.means = {{.count = count, .first_divisor = count}}},
                {.by_statistic = is_read},
                /*is_derived=*/true};
  };
  for (const OpWatch::Item& item : watch.items()) {
    if (watch.IsSum(item.tensor)) add(item.key, item.number, /*is_read=*/true);
  }
  const Tensors targets = TargetsOf(batch);
  if (const std::optional<int64_t> rows = RowsOf(targets)) {
    add(1, static_cast<double>(*rows), /*is_read=*/false);
    if (targets[0].defined())
      add(2, static_cast<double>(targets[0].numel()), /*is_read=*/false);
  }
  return all;
}

}  // namespace

void Returned::Read(const OpWatch& watch, const Batch& batch) {
  if (auto reading = ReadingOf(value, watch)) readings = {*std::move(reading)};
  if (!readings.empty() || !value.is_cpu() || watch.HasMade(value)) return;
  const auto own = value.item<double>();
  if (own == 0 && watch.may_have_guard()) equal_items[kStandIn] = {};
  const bool may_derive = !is_integer && watch.items().size() <= kMostItems;
  const auto divisors =
      may_derive ? HostDivisors(watch, batch) : std::map<uint64_t, Reading>();
  for (const auto& [tensor, number, key, in_stage] : watch.items()) {
    items_of_stage += in_stage ? 1 : 0;
    const bool is_equal =
        number == own || (std::isnan(number) && std::isnan(own));
    if (is_equal || MayComeFrom(own, number)) {
      Reading reading = ReadingOf(tensor, watch)
                            .value_or(Reading{{.kind = LossShape::Kind::kUnsure,
                                               .doubt = Doubt::kGrave}});
      reading.is_derived = !is_equal;
      if (!reading.divides() || !is_integer)
        equal_items[key] = std::move(reading);
    }
    if (!watch.IsSum(tensor)) continue;
    for (const auto& [of_divisor, quotient] : divisors) {
      if (of_divisor != key &&
          MayComeFrom(own, number / quotient.shape.means[0].count))
        equal_items[absl::HashOf(key, of_divisor)] = quotient;
    }
  }
}

bool Returned::is_zero() const {
  return !value.defined() || (value.is_cpu() && value.item<double>() == 0);
}

bool Returned::may_divide() const {
  return std::ranges::any_of(readings, &Reading::divides) ||
         std::ranges::any_of(equal_items | std::views::values,
                             &Reading::divides);
}

bool ItemMatcher::Match(std::vector<Returned>& parts) {
  const auto tells = [](const Returned& part) {
    return !part.is_zero() && part.readings.empty();
  };
  const auto narrow = [&] {
    std::erase_if(keys_, [&](uint64_t key) {
      return std::ranges::any_of(parts, [&](const Returned& part) {
        return tells(part) && !part.equal_items.contains(key);
      });
    });
  };
  const auto first = std::ranges::find_if(parts, tells);
  for (const Returned& part : parts)
    most_items_of_stage_ = std::max(most_items_of_stage_, part.items_of_stage);
  narrow();
  if (keys_.empty() && first != parts.end()) {
    const auto keys = first->equal_items | std::views::keys;
    keys_ = {keys.begin(), keys.end()};
    narrow();
  }
  // Its operators may differ between calls, as a loop's over rows do.
  const auto is_read = [](const auto& item) {
    return item.first != kStandIn && !item.second.is_derived;
  };
  const bool has_no_key =
      keys_.empty() && std::ranges::all_of(parts, [&](const Returned& part) {
        return tells(part) ? std::ranges::any_of(part.equal_items, is_read)
                           : part.readings.empty();
      });
  for (Returned& part : parts) {
    for (const auto& item : part.equal_items) {
      if (keys_.contains(item.first) || (has_no_key && !item.second.is_derived))
        part.readings.push_back(item.second);
    }
    // A guard may have kept the host from working one of them out.
    const bool may_stand_in = part.readings.size() < keys_.size() ||
                              (part.equal_items.contains(kStandIn) &&
                               part.items_of_stage < most_items_of_stage_);
    if (!part.readings.empty() && may_stand_in) part.readings.emplace_back();
  }
  return !has_no_key || first != parts.end();
}

}  // namespace pipeloom::internal
