! Each image sends strided edges of a plane to the next, for as many steps as the argument says.
! It prints the sum of the last halos.
program halo
  use iso_fortran_env, only: int64, real64
  implicit none
  integer, parameter :: n = 128
  real(real64), allocatable :: field(:, :)[:]
  real(real64) :: total
  integer(int64) :: start, finish, rate
  integer :: step, steps, next
  character(16) :: argument

  call get_command_argument(1, argument)
  read (argument, *) steps
  allocate (field(0:n + 1, n)[*])
  next = mod(this_image(), num_images()) + 1
  field = 0
  sync all
  call system_clock(start, rate)
  do step = 1, steps
    field(1, :) = field(0, :) + 1
    field(n, :) = field(n + 1, :) + 2
    sync all
    field(0, :)[next] = field(1, :)
    field(n + 1, :)[next] = field(n, :)
    sync all
  end do
  call system_clock(finish)
  total = sum(field(0, :)) + sum(field(n + 1, :))
  call co_sum(total)
  if (this_image() == 1) print '(a, f0.1, /, a, f9.6)', 'answer ', total, 'seconds ', real(finish - start, real64)/rate
end program
