// Selects the C++ Pendulum in RLtools' headers. Its Python package requires this file name and this alias.
#include <rl_tools/rl/environments/pendulum/operations_cpu.h>

template <typename Scalar, typename Index>
using ENVIRONMENT_FACTORY =
    rl_tools::rl::environments::Pendulum<rl_tools::rl::environments::pendulum::Specification<Scalar, Index>>;
