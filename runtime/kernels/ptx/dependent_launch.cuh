// Programmatic dependent launch. Neither call does anything unless a launch was given that attribute.
#pragma once

namespace ctaflow {

// Once every CTA has called it, the next launch on the stream may take each SM that comes free.
__device__ inline void launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

// Waits until the launch before this one has ended, and its stores can be seen.
__device__ inline void await_prerequisites() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

}  // namespace ctaflow
