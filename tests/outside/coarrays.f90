! Fortran coarrays, which OpenCoarrays turns into MPI one-sided calls. Every result has a closed form.
program coarrays
  use, intrinsic :: iso_fortran_env, only: atomic_int_kind, event_type, int64, lock_type
  implicit none

  integer, parameter :: rounds = 200
  integer :: me, images, next, previous

  me = this_image()
  images = num_images()
  next = modulo(me, images) + 1
  previous = modulo(me - 2, images) + 1
  call pascals_triangle()
  call strided_sections()
  call counters()
  call token_ring()
  call allocatable_components()
  sync all
  if (me == 1) print "(a)", "coarrays are right"

contains

  ! A halo exchange: each step adds every cell's left neighbour, so a single 1 becomes binomial coefficients.
  subroutine pascals_triangle()
    integer, parameter :: width = 16, steps = 30
    integer(int64), allocatable :: row(:)[:]
    integer(int64) :: binomial
    integer :: step, k

    allocate (row(0:width)[*])
    row = 0
    if (me == 1) row(1) = 1
    do step = 1, steps
      sync all
      if (me < images) row(0)[me + 1] = row(width)
      sync all
      row(1:) = row(1:) + row(:width - 1)
    end do
    binomial = 1
    do k = 0, me * width - 1
      if (k / width == me - 1) then
        if (row(modulo(k, width) + 1) /= binomial) error stop "wrong binomial coefficient"
      end if
      binomial = binomial * (steps - k) / (k + 1)
    end do
  end subroutine

  subroutine strided_sections()
    integer, parameter :: n = 200
    integer, allocatable :: matrix(:, :)[:], numbers(:, :), expected(:, :), line(:)
    integer :: i

    allocate (matrix(n, n)[*], numbers(n, n), expected(n, n), line(n))
    numbers = reshape([(i, i = 1, n * n)], [n, n])
    matrix = me * numbers
    sync all
    line(:) = matrix(7, :)[next]
    if (any(line /= next * numbers(7, :))) error stop "wrong strided get"
    sync all
    matrix(1:n:2, 2:n:2)[next] = numbers(:n / 2, :n / 2)
    sync all
    expected = me * numbers
    expected(1:n:2, 2:n:2) = numbers(:n / 2, :n / 2)
    if (any(matrix /= expected)) error stop "wrong strided put"
  end subroutine

  ! Debian 12's OpenCoarrays never returns the old value from atomic_fetch_add, so that is left out.
  subroutine counters()
    integer(atomic_int_kind), save :: atomic[*] = 0
    integer, save :: guarded[*] = 0
    type(lock_type), save :: guard[*]
    integer(atomic_int_kind) :: total
    integer :: i

    sync all
    do i = 1, rounds
      call atomic_add(atomic[1], i)
      if (modulo(i, 20) /= 0) cycle
      lock (guard[1])
      guarded[1] = guarded[1] + 1
      unlock (guard[1])
    end do
    sync all
    call atomic_ref(total, atomic[1])
    if (total /= images * rounds * (rounds + 1) / 2) error stop "an atomic lost an update"
    if (guarded[1] /= images * rounds / 20) error stop "the lock lost an update"
  end subroutine

  subroutine token_ring()
    type(event_type), save :: arrived[*]
    integer, save :: token[*] = 0
    integer :: lap

    sync all
    do lap = 1, 10
      if (me /= 1) event wait (arrived)
      token[next] = token + 1
      event post (arrived[next])
      if (me == 1) event wait (arrived)
    end do
    if (me == 1 .and. token /= 10 * images) error stop "an event overtook its data"
  end subroutine

  ! These live in a dynamic window.
  subroutine allocatable_components()
    type ragged
      integer, allocatable :: values(:)
    end type
    type(ragged), save :: list[*]
    integer, allocatable :: copy(:)
    integer :: i

    allocate (list%values(100 * me), copy(100 * previous))
    list%values = [(me * i, i = 1, 100 * me)]
    sync all
    copy(:) = list[previous]%values(:)
    if (any(copy /= [(previous * i, i = 1, 100 * previous)])) error stop "wrong component"
    sync all
  end subroutine
end program
