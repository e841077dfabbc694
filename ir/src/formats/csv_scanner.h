// Cuts CSV text into lines and cells. Not a public interface.

#ifndef PIPELOOM_IR_SRC_FORMATS_CSV_SCANNER_H_
#define PIPELOOM_IR_SRC_FORMATS_CSV_SCANNER_H_

#include <cstddef>
#include <string_view>

namespace pipeloom::formats {

struct CsvCell {
  // Without quotes and surrounding space. It points into the scanned text.
  std::string_view text;
  // What ended the cell: a separator, '#' for a comment, or '\n' for the end
  // of the line or of the text.
  char ending = '\n';
  // Padding that Python's csv module and strip() would leave in the cell.
  bool odd_padding = false;
  // A quote that is never closed, or text after a closing one.
  bool broken_quote = false;

  bool ends_line() const { return ending == '\n' || ending == '#'; }
};

// No action holds a comma, a tab or a bar, nor a semicolon outside brackets,
// so all of them separate cells and nothing has to be guessed. A copy of a
// scanner goes on from the same place.
class CsvScanner {
 public:
  explicit CsvScanner(std::string_view text) : text_(text) {}

  bool done() const { return at_ == text_.size(); }
  size_t offset() const { return at_; }
  // After a cell that ends its line, the scanner is at the next line.
  CsvCell Next();

 private:
  bool AtComment(size_t cell_start) const;
  void ScanQuoted(CsvCell& cell);
  void ScanBare(size_t cell_start);
  char TakeEnding();

  std::string_view text_;
  size_t at_ = 0;
};

}  // namespace pipeloom::formats

#endif  // PIPELOOM_IR_SRC_FORMATS_CSV_SCANNER_H_
