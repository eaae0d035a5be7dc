"""Generates the C++ that runs a schedule of kernel calls on OpenMP's threads."""

from collections.abc import Sequence

from noisyrl.framework.engine.codegen.schedule import THREAD_COUNT, Task

# An exception cannot leave an OpenMP region, so it is stored, and ends the other thread's wait.
THREAD_RUNTIME = """
#include <atomic>
#include <climits>
#include <exception>
#include <omp.h>
#include <thread>
struct Progress {
    struct alignas(128) { std::atomic<int> value{-1}; } last_call[2];
    std::exception_ptr errors[2];
    void publish(int thread, int call) { last_call[thread].value.store(call, std::memory_order_release); }
    bool wait(int thread, int call) {
        int value;
        for (int spin_count = 0; (value = last_call[thread].value.load(std::memory_order_acquire)) < call;)
            if (spin_count < 100000) ++spin_count; else std::this_thread::yield();
        return value != INT_MAX;
    }
};
template <typename Serial, typename Part> void run_threads(Serial run_serial, Part run_part) {
    Progress progress;
    #pragma omp parallel num_threads(2)
    {
        int thread = omp_get_thread_num();
        try {
            omp_get_num_threads() == 2 ? run_part(thread, progress) : run_serial();
        } catch (...) {
            progress.errors[thread] = std::current_exception();
            progress.publish(thread, INT_MAX);
        }
    }
    for (auto& error : progress.errors) if (error) std::rethrow_exception(error);
}
"""


def format_threads(statements: Sequence[str], tasks: Sequence[Task]) -> str:
    """OpenMP may grant only one thread, which then runs every statement in order."""
    awaited = {task.prerequisite for task in tasks}
    parts: list[list[str]] = [[] for _ in range(THREAD_COUNT)]
    last_awaited = [-1] * THREAD_COUNT
    for index, (statement, task) in enumerate(zip(statements, tasks, strict=True)):
        if task.prerequisite is not None and task.prerequisite > last_awaited[task.thread]:
            last_awaited[task.thread] = task.prerequisite
            parts[task.thread].append(f"if (!progress.wait({1 - task.thread}, {task.prerequisite})) return;")
        parts[task.thread].append(statement + f" progress.publish({task.thread}, {index});" * (index in awaited))
    serial, first, second = map("\n".join, (statements, *parts))
    return (
        f"run_threads([&] {{\n{serial}\n}}, [&](int thread, Progress& progress) {{\n"
        f"if (thread == 0) {{\n{first}\n}} else {{\n{second}\n}} }});"
    )
