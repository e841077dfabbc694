// The timeline to scale, with each rank's memory under it.

#include <algorithm>
#include <cmath>
#include <set>
#include <string>
#include <utility>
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

// Lengths are in pixels.
constexpr double kMargin = 16;
constexpr double kLeastPlot = 820;
constexpr double kMostPlot = 3200;
constexpr double kLane = 28;
constexpr double kCopyLane = 6;
constexpr double kPill = 18;
constexpr double kStrip = 20;
constexpr double kLine = 17;

class Drawing {
 public:
  explicit Drawing(const Picture& picture)
      : picture_(picture),
        schedule_(*picture.schedule),
        pale_(PaleStages(schedule_.placement)),
        top_(schedule_.num_ranks(), -1) {
    length_ = picture.window.end - picture.window.start;
    if (!(length_ > 0)) length_ = 1;
    const double cell = std::max(
        {16.0, 4 + TextWidth(absl::StrCat(schedule_.num_stages() - 1, "W"), 9),
         3 + TextWidth(absl::StrCat(schedule_.num_microbatches - 1), 11)});
    plot_ = std::ceil(std::clamp(length_ / picture.TypicalDuration() * cell,
                                 kLeastPlot, kMostPlot));
    left_ =
        std::ceil(kMargin + 10 + TextWidth(RankName(picture.ranks.back()), 12));
    double peak_width = 12;
    for (const double peak : picture.timeline.peak_memory)
      peak_width = std::max(
          peak_width,
          6 + TextWidth(MemoryText(peak, picture.timeline.has_units), 11));
    width_ = std::ceil(left_ + plot_ + peak_width + kMargin);
  }

  std::string Finish() && {
    y_ = kMargin - 4;
    Paragraph(Printable(schedule_.name), R"(class="ink" font-weight="bold")",
              15);
    Paragraph(DescribeShape(schedule_) + "; " + DescribeFigures(picture_),
              R"(class="soft")", 12);
    y_ += 8;
    DrawTimeline();
    if (picture_.predicted) DrawMemory();
    DrawLegend();
    if (!picture_.faults.empty()) y_ += 8;
    for (const std::string& line : DescribeFaults(picture_))
      Paragraph(line, R"(class="fault")", 12);
    return SvgDocument(schedule_.name, width_, y_ + kMargin,
                       Marker("head") + Marker("fault"), out_);
  }

 private:
  struct Box {
    double x, y, width, height;
  };

  static std::string RankName(int rank) { return absl::StrCat("rank ", rank); }

  static std::string Marker(const char* ink) {
    return absl::StrCat(
        R"(<marker id="pipeloom-)", ink,
        R"(" markerWidth="5" markerHeight="5" refX="4.5" refY="2.5" )",
        R"(orient="auto"><path class=")", ink,
        "\" d=\"M0 0L5 2.5L0 5z\"/></marker>\n");
  }

  double X(double time) const {
    const double share = (time - picture_.window.start) / length_;
    return left_ + plot_ * std::clamp(share, 0.0, 1.0);
  }

  void Rect(const Box& box, const std::string& attributes) {
    absl::StrAppend(&out_, R"(<rect x=")", Px(box.x), R"(" y=")", Px(box.y),
                    R"(" width=")", Px(box.width), R"(" height=")",
                    Px(box.height), "\" ", attributes, "/>\n");
  }

  // `xml` is already escaped.
  void Text(double x, double y, const std::string& xml,
            const std::string& attributes = "") {
    absl::StrAppend(&out_, R"(<text x=")", Px(x), R"(" y=")", Px(y), "\"",
                    attributes.empty() ? "" : " ", attributes, ">", xml,
                    "</text>\n");
  }

  void Paragraph(const std::string& text, const char* attributes, double size) {
    if (text.empty()) return;
    const int room = static_cast<int>((width_ - 2 * kMargin) / size / kAdvance);
    for (const std::string& line : Wrap(text, room)) {
      y_ += size + 5;
      Text(kMargin, y_, XmlText(line),
           absl::StrCat(attributes, R"( font-size=")", size, "\""));
    }
  }

  void DrawTimeline() {
    const double gap = HasMessages(schedule_) ? 18 : 5;
    const double copies = HasCopies(schedule_) ? kCopyLane + 1 : 0;
    const double axis = y_ += 14;
    y_ += 7;
    // Suspects are named in pills under their rank's lane. The last rank's go
    // above it, so that a cycle of two neighbours crosses no lane.
    std::vector<std::pair<ActionRef, Box>> suspects;
    for (const int rank : picture_.ranks) {
      const bool above =
          !suspects.empty() && rank == picture_.suspects.back().rank;
      if (above) {
        y_ += kPill;
        PlaceSuspects(rank, suspects);
        y_ += 6;
      }
      top_[rank] = y_;
      y_ += kLane + copies;
      if (!above) PlaceSuspects(rank, suspects);
      y_ += rank == picture_.ranks.back() ? 4 : gap;
    }
    DrawAxis(axis);
    for (const int rank : picture_.ranks) {
      Text(kMargin, top_[rank] + kLane / 2 + 4, RankName(rank),
           R"(class="ink")");
      Rect({left_, top_[rank], plot_, kLane}, R"(class="idle")");
    }
    if (picture_.faults.empty()) DrawMessages();
    out_ += "<g fill=\"#111\" text-anchor=\"middle\" font-size=\"9\">\n";
    for (const int rank : picture_.ranks) {
      for (int index = 0; index < schedule_.rows[rank].size(); ++index)
        DrawAction({rank, index});
    }
    out_ += "</g>\n";
    DrawSuspects(suspects);
  }

  void DrawAxis(double baseline) {
    const double label = TextWidth(Number(picture_.window.end), 11);
    const double step = RoundStep(length_ * std::max(60.0, label + 24) / plot_);
    const double first = std::ceil(picture_.window.start / step);
    std::string lines;
    for (int i = 0; i * 60 <= plot_; ++i) {
      const double time = (first + i) * step;
      if (time > picture_.window.end) break;
      absl::StrAppend(&lines, "M", Px(X(time)), " ", Px(baseline + 3), "V",
                      Px(y_));
      if (X(time) + TextWidth(Number(time), 11) / 2 > width_) continue;
      Text(X(time), baseline, Number(time),
           R"(class="soft" font-size="11" text-anchor="middle")");
    }
    absl::StrAppend(&out_, R"(<path class="grid" d=")", lines, "\"/>\n");
  }

  Box BoxOf(int rank, const Interval& time) const {
    const double width = X(time.end) - X(time.start);
    const double inset = width > 4 ? 0.5 : 0;
    return {X(time.start) + inset, top_[rank], width - 2 * inset, kLane};
  }

  // Ties the halves of an overlapped pair together.
  void Underline(const Box& box) {
    Rect({box.x + 2, box.y + box.height - 3.5, box.width - 4, 2},
         R"(fill="#111")");
  }

  void DrawAction(ActionRef ref) {
    const Action& action = picture_.action(ref);
    const Interval& time = picture_.time(ref);
    if (!picture_.InWindow(time)) return;
    if (IsCopy(action.kind) && picture_.IsSelected(action)) {
      const Box box = BoxOf(ref.rank, time);
      used_.insert(action.kind);
      Rect({box.x, box.y + kLane + 1, std::max(box.width, 1.0), kCopyLane},
           Fill(FillColor(action.kind)));
    }
    if (!IsCompute(action.kind)) return;
    const bool faded = !picture_.IsSelected(action) ||
                       (!picture_.cycle.empty() && !picture_.IsSuspect(ref));
    if (faded) {
      absl::StrAppend(&out_, "<g opacity=\"",
                      picture_.IsSelected(action) ? ".7" : ".35", "\">\n");
    }
    ForEachPart(action, [&](const Action& part) {
      const Box box =
          BoxOf(ref.rank, TimeOfPart(action, part, time, picture_.costs));
      used_.insert(part.kind);
      Rect(box, Fill(FillColor(part.kind, pale_[part.stage])));
      if (!picture_.IsSelected(action)) return;
      const std::string kind =
          absl::StrCat(part.stage, std::string(ToString(part.kind)));
      const std::string microbatch = absl::StrCat(part.microbatch);
      const double x = box.x + box.width / 2;
      if (std::max(TextWidth(kind, 9), TextWidth(microbatch, 11)) < box.width) {
        Text(x, box.y + 10.5,
             absl::StrCat(kind, R"(<tspan x=")", Px(x),
                          R"(" dy="11.5" font-size="11" font-weight="bold">)",
                          microbatch, "</tspan>"));
      } else if (TextWidth(microbatch, 9) < box.width) {
        Text(x, box.y + kLane / 2 + 3, microbatch);
      }
    });
    if (action.kind == ActionKind::kOverlap) {
      used_.insert(action.kind);
      const Box box = BoxOf(ref.rank, time);
      if (box.width > 6) Underline(box);
    }
    if (faded) out_ += "</g>\n";
  }

  // From the end of the compute that makes each tensor to the start of the
  // compute that uses it.
  void DrawMessages() {
    std::string arrows;
    for (const Link& link : picture_.links) {
      if (link.send.rank == kNone) continue;
      const double from = top_[link.producer.rank];
      const double to = top_[link.consumer.rank];
      if (from < 0 || to < 0 ||
          !picture_.microbatches.Contains(link.message.microbatch)) {
        continue;
      }
      absl::StrAppend(&arrows, R"(<path d="M)",
                      Px(X(picture_.time(link.producer).end)), " ",
                      Px(from < to ? from + kLane : from), "L",
                      Px(X(picture_.time(link.consumer).start)), " ",
                      Px(from < to ? to : to + kLane), "\"/>\n");
    }
    if (arrows.empty()) return;
    has_arrows_ = true;
    absl::StrAppend(&out_,
                    "<g class=\"arrow\" marker-end=\"url(#pipeloom-head)\">\n",
                    arrows, "</g>\n");
  }

  // Its label, after its number in the cycle if it has one.
  std::string PillText(ActionRef ref) const {
    std::string label = Label(schedule_, picture_.action(ref));
    const auto found = std::ranges::find(picture_.cycle, ref);
    if (found == picture_.cycle.end()) return label;
    return absl::StrCat(found - picture_.cycle.begin() + 1, ". ", label);
  }

  void PlaceSuspects(int rank, std::vector<std::pair<ActionRef, Box>>& placed) {
    double free = -1;
    for (const ActionRef ref : picture_.suspects) {
      if (ref.rank != rank) continue;
      const double width = TextWidth(PillText(ref), 11) + 12;
      const double x =
          std::min(X(picture_.IssueTime(ref)), left_ + plot_ - width);
      if (free < 0 || free + width > left_ + plot_) {
        y_ += kPill + 6;
        free = left_;
      }
      placed.push_back({ref, {std::max(x, free), y_ - kPill, width, kPill}});
      free = placed.back().second.x + width + 28;
    }
  }

  void DrawSuspects(const std::vector<std::pair<ActionRef, Box>>& placed) {
    const auto box_of = [&](ActionRef ref) -> const Box* {
      for (const auto& entry : placed) {
        if (entry.first == ref) return &entry.second;
      }
      return nullptr;
    };
    const std::vector<ActionRef>& cycle = picture_.cycle;
    for (size_t i = 0; i < cycle.size(); ++i) {
      const Box* from = box_of(cycle[i]);
      const Box* to = box_of(cycle[(i + 1) % cycle.size()]);
      if (from != nullptr && to != nullptr && from != to) DrawWait(*from, *to);
    }
    for (const auto& [ref, box] : placed) {
      if (IsCompute(picture_.action(ref).kind) &&
          picture_.InWindow(picture_.time(ref))) {
        Rect(BoxOf(ref.rank, picture_.time(ref)),
             R"(class="wait" fill="none" stroke-width="2")");
      }
      Rect(box, R"(class="fault" rx="9")");
      Text(box.x + 6, box.y + 13, XmlText(PillText(ref)),
           R"(class="page" font-size="11")");
    }
  }

  void DrawWait(const Box& from, const Box& to) {
    std::string path;
    if (from.y == to.y) {
      // Two pills that wait for each other get a line each.
      const bool rightward = from.x < to.x;
      path = absl::StrCat(Px(rightward ? from.x + from.width : from.x), " ",
                          Px(from.y + (rightward ? 5 : 11)), "H",
                          Px(rightward ? to.x : to.x + to.width));
    } else {
      const bool down = from.y < to.y;
      const double shift = down ? -8 : 8;
      const std::string x0 = Px(from.x + from.width / 2 + shift);
      const std::string x1 = Px(to.x + to.width / 2 + shift);
      const double y0 = down ? from.y + kPill : from.y;
      const double y1 = down ? to.y : to.y + kPill;
      // It ends with a straight piece, so that its head is clear of the pill.
      path = absl::StrCat(x0, " ", Px(y0), "C", x0, " ", Px(y0 - 2 * shift),
                          " ", x1, " ", Px(y1 + 3 * shift), " ", x1, " ",
                          Px(y1 + shift), "V", Px(y1));
    }
    absl::StrAppend(&out_,
                    R"(<path class="wait" fill="none" stroke-width="1.6" d="M)",
                    path, "\" marker-end=\"url(#pipeloom-fault)\"/>\n");
  }

  void DrawMemory() {
    double most = 0;
    for (const double peak : picture_.timeline.peak_memory)
      most = std::max(most, peak);
    if (!(most > 0)) return;
    y_ += kLine + 2;
    Text(left_, y_, "memory", R"(class="soft" font-size="11")");
    Text(width_ - kMargin, y_, "peak",
         R"(class="soft" font-size="11" text-anchor="end")");
    y_ += 2;
    for (const int rank : picture_.ranks) {
      y_ += kStrip + 4;
      std::string path = absl::StrCat("M", Px(left_), " ", Px(y_));
      double held = 0;
      const auto level = [&] {
        return "V" + Px(y_ - kStrip * std::max(held, 0.0) / most);
      };
      const std::vector<MemorySample>& samples = picture_.memory[rank];
      size_t i = 0;
      for (; i < samples.size() && samples[i].time < picture_.window.start; ++i)
        held = samples[i].value;
      path += level();
      for (; i < samples.size() && samples[i].time <= picture_.window.end;
           ++i) {
        held = samples[i].value;
        absl::StrAppend(&path, "H", Px(X(samples[i].time)), level());
      }
      absl::StrAppend(&out_, R"(<path class="memory" stroke-width=".7" d=")",
                      path, "H", Px(left_ + plot_), "V", Px(y_), "z\"/>\n");
      Text(kMargin, y_ - 5, RankName(rank), R"(class="soft")");
      Text(width_ - kMargin, y_ - 5, picture_.PeakText(rank),
           R"(class="ink" font-size="11" text-anchor="end")");
    }
  }

  void DrawLegend() {
    double x = left_;
    y_ += kLine + 10;
    // Writes `meaning`, and returns the place for its symbol.
    const auto entry = [&](const std::string& meaning) {
      const double width = 19 + TextWidth(meaning, 11);
      if (x + width > width_ - kMargin) {
        x = left_;
        y_ += kLine;
      }
      Text(x + 19, y_, meaning, R"(class="soft" font-size="11")");
      return Box{std::exchange(x, x + width + 16), y_ - 10, 14, 12};
    };
    for (const ActionKind kind : used_) {
      const Box box = entry(Meaning(kind));
      Rect(box, Fill(FillColor(kind)));
      if (kind == ActionKind::kOverlap) Underline(box);
    }
    Rect(entry("idle"), R"(class="idle")");
    const auto arrow = [&](const char* meaning, const char* ink,
                           const char* head) {
      const Box box = entry(meaning);
      absl::StrAppend(&out_, R"(<path class=")", ink, R"(" d="M)", Px(box.x),
                      " ", Px(box.y + 6), R"(h14" marker-end="url(#pipeloom-)",
                      head, ")\"/>\n");
    };
    if (has_arrows_) arrow("message", "arrow", "head");
    if (!picture_.cycle.empty()) arrow("waits for", "wait", "fault");
  }

  const Picture& picture_;
  const Schedule& schedule_;
  const std::vector<bool> pale_;
  // The top of each rank's lane; negative for a rank that is not shown.
  std::vector<double> top_;
  // The window's length in time, and in pixels.
  double length_ = 0;
  double plot_ = 0;
  double left_ = 0;
  double width_ = 0;
  // The bottom of what is drawn so far.
  double y_ = 0;
  std::set<ActionKind> used_;
  bool has_arrows_ = false;
  std::string out_;
};

}  // namespace

std::string DrawSvg(const Picture& picture) {
  return Drawing(picture).Finish();
}

}  // namespace pipeloom::viz
