// Loops over XLA's threads. Tasks write to places of their own, so the threads change no result.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "tiles.h"

// A thread takes its own share of the tasks in order, so that what it has fetched ahead is its own, and then the rest.
struct Loop {
  struct alignas(64) Share {
    std::atomic<Index> begun{0};
  };
  const Index count;
  const std::function<void(Index)> task;
  std::vector<Share> shares;

  void work(Index own) {
    for (Index turn = own, threads = shares.size(); turn < own + threads; ++turn) {
      const Index share = turn % threads, first = share * count / threads, end = (share + 1) * count / threads;
      for (Index i; (i = first + shares[share].begun++) < end;) task(i);
    }
  }
};

// Where a loop is open to other threads. Its owner waits only for those that came, so a busy pool cannot block it.
struct alignas(64) Offer {
  std::atomic<Loop*> loop{nullptr};
  std::atomic<Index> helpers{0};

  void help(Index own) {
    if (!loop) return;
    ++helpers;
    if (Loop* open = loop) open->work(own), loop = nullptr;
    --helpers;
  }

  void run(Loop& tasks, Index own, void (*meanwhile)()) {
    loop = &tasks, tasks.work(own), loop = nullptr;
    while (helpers) meanwhile();
  }
};

constexpr Index kWorthAThread = 1 << 19;  // In multiplications.

// While one lasts, `in_parallel` has other threads, as many as the kernel's largest loop is worth.
class Team {
 public:
  Team(ffi::ThreadPool& pool, Index multiplications) {
    const Index threads = std::min<Index>(multiplications / kWorthAThread + 1, pool.num_threads());
    if (threads < 2) return;
    shared_.reset(new Shared{std::vector<Offer>(1 + threads)});
    member_ = {shared_.get(), 0, false};
    for (Index i = 1; i < threads; ++i)
      pool.Schedule([shared = shared_] {
        if (member_.team) return;  // A full queue makes the caller run this itself.
        for (member_ = {shared.get(), shared->joined++, true}; !shared->is_done;) help();
        member_ = {};
      });
  }
  ~Team() {
    if (shared_) shared_->is_done = true, member_ = {};
  }

  template <typename Task>
  friend void in_parallel(Index count, Index multiplications, const Task& task);

 private:
  // The first offer is the outer loop, and then each thread has one.
  struct Shared {
    std::vector<Offer> offers;
    std::atomic<Index> joined{1};
    std::atomic<bool> is_done{false};
  };
  struct Member {
    Shared* team;
    Index own;
    bool is_in_a_task;
  };
  static inline thread_local Member member_;
  std::shared_ptr<Shared> shared_;

  static void help() {
    for (Offer& offer : member_.team->offers) offer.help(member_.own);
    std::this_thread::yield();
  }
};

// Runs `task(i)` for each i below `count`. A task may have such a loop too, one deep, and idle threads will join it.
template <typename Task>
void in_parallel(Index count, Index multiplications, const Task& task) {
  const auto [team, own, is_inner] = Team::member_;
  if (!team || count < 2 || multiplications < kWorthAThread) {
    for (Index i = 0; i < count; ++i) task(i);
    return;
  }
  Team::member_.is_in_a_task = true;
  Loop loop{count, std::ref(task), std::vector<Loop::Share>(team->offers.size() - 1)};
  team->offers[is_inner ? 1 + own : 0].run(loop, own, is_inner ? std::this_thread::yield : Team::help);
  Team::member_.is_in_a_task = is_inner;
}
