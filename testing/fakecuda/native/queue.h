// A device's queue of work, and the fault that ends all work.
#pragma once
#include <c10/util/Exception.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace fakecuda {
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
constexpr int kDevices = 2;

struct Fault {
  int code;
  const char* text;
};
constexpr Fault kAssert{710, "device-side assert triggered"};
constexpr Fault kIllegalAccess{700, "an illegal memory access was encountered"};
inline std::atomic<const Fault*> fault{nullptr};
inline std::atomic<bool> warns_of_reads{false};

inline bool launches_block() {
  const char* value = std::getenv("CUDA_LAUNCH_BLOCKING");
  return value && *value == '1';
}

inline void raise_any_fault() {
  const Fault* found = fault;
  if (!found) return;
  std::string text = std::string("CUDA error: ") + found->text + "\n";
  if (!launches_block())
    text += "CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below "
            "might be incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n";
  text += "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n";
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, found->code, text);
}

// It is empty unless something slow holds it up: otherwise a kernel runs as it is launched.
class Queue {
 public:
  using Job = std::function<void()>;
  std::atomic<int> queued{0}, finished{0};

  bool is_idle() const { return finished == queued; }

  void hold() {
    std::lock_guard<std::mutex> lock(mutex_);
    if (jobs_.empty()) held_since_ = Clock::now();
    jobs_.emplace_back();
    queued++;
  }

  // Ends the oldest hold, and runs the jobs up to the next. Without the lock, as freeing a tensor may need the GIL.
  void release() {
    while (Job job = advance()) job();
  }

  void submit(Job job) {
    std::unique_lock<std::mutex> lock(mutex_);
    if (jobs_.empty()) {
      lock.unlock();
      return job();
    }
    jobs_.push_back(std::move(job));
    queued++;
  }

  // Whether the kernel must queue. That costs twice the work, so a short hold is sat out.
  bool launch() {
    while (!is_idle() && (Clock::now() < held_since_.load() + 100ms || queued - finished >= kDepth))
      std::this_thread::sleep_for(200us);
    raise_any_fault();
    return !is_idle();
  }

  void read() {
    if (warns_of_reads) TORCH_WARN("called a synchronizing CUDA operation");
    drain();
  }

  // CUDA spins on a whole core. A twentieth of one still looks busy, and leaves the rest to the other tests.
  void drain() {
    while (!is_idle() && !fault) {
      for (auto end = Clock::now() + 50us; Clock::now() < end;) {}
      std::this_thread::sleep_for(1ms);
    }
    raise_any_fault();
  }

 private:
  static constexpr int kDepth = 1024;
  std::mutex mutex_;
  std::deque<Job> jobs_;  // an empty one is a hold, or is running
  std::atomic<Clock::time_point> held_since_{};

  Job advance() {
    std::lock_guard<std::mutex> lock(mutex_);
    jobs_.pop_front();
    finished++;
    return jobs_.empty() ? nullptr : std::exchange(jobs_.front(), nullptr);
  }
};

// Never destroyed: a thread may still be using one when the process exits.
inline Queue* const queues = new Queue[kDevices];
}  // namespace fakecuda
