// Step against peak memory, with a colour and a shape for each schedule's name.

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "support/strings.h"
#include "support/text.h"
#include "viz/src/draw/formats.h"
#include "viz/src/draw/legend.h"
#include "viz/src/draw/strings.h"
#include "viz/src/draw/svg_parts.h"

namespace pipeloom::viz {
namespace {

constexpr double kPlotLeft = 80, kPlotTop = 40, kPlotWidth = 640,
                 kPlotHeight = 420;
constexpr double kLegendLine = 20;

// Paul Tol's "bright" colours. With the three shapes they give 21 marks.
constexpr const char* kMarkColors[] = {"#4477aa", "#ee6677", "#228833",
                                       "#ccbb44", "#66ccee", "#aa3377",
                                       "#999999"};
constexpr const char* kMarkShapes[] = {"m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
                                       "m0-5l5 9h-10z", "m-4-4h8v8h-8z"};

// From a round number at or below the least value to one at or above the most.
struct Axis {
  Axis(double least, double most)
      : tick(RoundStep(std::max({(most - least) / 8, most / 1000, 1e-300}))),
        low(std::floor(least / tick) * tick),
        ticks(std::max(1, static_cast<int>(std::ceil((most - low) / tick)))) {}

  double Share(double value) const { return (value - low) / (tick * ticks); }

  double tick, low;
  int ticks;
};

std::string SvgText(double x, double y, const std::string& text,
                    const char* attributes) {
  return absl::StrFormat("<text x=\"%s\" y=\"%s\" %s>%s</text>\n", Px(x), Px(y),
                         attributes, XmlText(text));
}

std::string Mark(size_t series, double x, double y, const std::string& title) {
  return absl::StrFormat(
      "<path d=\"M%s %s%s\" %s fill-opacity=\".85\"><title>%s</title></path>\n",
      Px(x), Px(y), kMarkShapes[series % std::size(kMarkShapes)],
      Fill(kMarkColors[series % std::size(kMarkColors)]), XmlText(title));
}

}  // namespace

std::string DrawScatter(const std::vector<SourceFigures>& results) {
  std::vector<const SourceFigures*> points;
  std::vector<double> steps, memories;
  bool has_units = false;
  for (const SourceFigures& result : results) {
    if (!result.figures.ok()) continue;
    points.push_back(&result);
    steps.push_back(result.figures->step);
    has_units = result.figures->has_units;
    memories.push_back(result.figures->most_memory() / (has_units ? 1e9 : 1));
  }
  const Axis across(0, points.empty() ? 1 : std::ranges::max(memories));
  const Axis up(points.empty() ? 0 : std::ranges::min(steps),
                points.empty() ? 1 : std::ranges::max(steps));
  const auto x = [&](double memory) {
    return kPlotLeft + kPlotWidth * across.Share(memory);
  };
  const auto y = [&](double step) {
    return kPlotTop + kPlotHeight * (1 - up.Share(step));
  };
  const double bottom = kPlotTop + kPlotHeight, right = kPlotLeft + kPlotWidth;

  std::string body =
      SvgText(kPlotLeft, kPlotTop - 16, has_units ? "step, ms" : "step",
              R"(class="ink" text-anchor="end")") +
      SvgText(kPlotLeft + kPlotWidth / 2, bottom + 38,
              has_units ? "peak memory, GB" : "peak memory",
              R"(class="ink" text-anchor="middle")");
  for (int i = 0; i <= across.ticks; ++i) {
    const double value = across.low + i * across.tick;
    absl::StrAppend(&body, R"(<path class="grid" d="M)", Px(x(value)), " ",
                    Px(kPlotTop), "V", Px(bottom), "\"/>\n",
                    SvgText(x(value), bottom + 18, Number(value),
                            R"(class="soft" text-anchor="middle")"));
  }
  for (int i = 0; i <= up.ticks; ++i) {
    const double value = up.low + i * up.tick;
    absl::StrAppend(&body, R"(<path class="grid" d="M)", Px(kPlotLeft), " ",
                    Px(y(value)), "H", Px(right), "\"/>\n",
                    SvgText(kPlotLeft - 8, y(value) + 4, Number(value),
                            R"(class="soft" text-anchor="end")"));
  }
  std::vector<std::string> names;
  double legend = 0;
  for (size_t i = 0; i < points.size(); ++i) {
    const std::string& source = points[i]->source;
    const std::string name = source.substr(0, source.rfind(":p="));
    const size_t series = std::ranges::find(names, name) - names.begin();
    if (series == names.size()) {
      names.push_back(name);
      const double line = kPlotTop + kLegendLine * static_cast<double>(series);
      body += Mark(series, right + 24, line, name) +
              SvgText(right + 36, line + 4, name, R"(class="ink")");
      legend = std::max(legend, TextWidth(Printable(name), 12));
    }
    body += Mark(series, x(memories[i]), y(steps[i]),
                 source + ": " + DescribeFigures(*points[i]->figures));
  }
  return SvgDocument(
      "step against peak memory", std::ceil(right + 52 + legend),
      std::max(bottom + 52,
               kPlotTop + kLegendLine * static_cast<double>(names.size())),
      "", body);
}

}  // namespace pipeloom::viz
