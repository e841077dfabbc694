// A flight record keeps only an error's code and text, so diagnosis knows some
// errors by a phrase. The executor writes each of them from here. Rewording one
// changes how older records are read.

#ifndef PIPELOOM_FLIGHT_PHRASES_H_
#define PIPELOOM_FLIGHT_PHRASES_H_

namespace pipeloom::flight {

// With any code: the error is a hook's, and not the transport's.
inline constexpr char kHookFailed[] = "hook failed";
// With FailedPrecondition: the handshake found ranks that differ.
inline constexpr char kDisagreeOn[] = "disagree on";
// With InvalidArgument: a message is not of the size that its receiver expects.
inline constexpr char kShapesAreStatic[] = "shapes are static";
inline constexpr char kSizeMismatch[] = "size mismatch";

}  // namespace pipeloom::flight

#endif  // PIPELOOM_FLIGHT_PHRASES_H_
