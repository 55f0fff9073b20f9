! Windows, Fortran's own types and a subarray, through the mpi_f08 bindings.
program fortran
  use, intrinsic :: iso_c_binding
  use mpi_f08
  implicit none

  integer(MPI_ADDRESS_KIND), parameter :: origin = 0
  integer :: rank, ranks, next, previous

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks)
  next = modulo(rank + 1, ranks)
  previous = modulo(rank - 1, ranks)
  call complex_sums_into_a_subarray()
  call locations_and_logicals()
  call predefined_attributes()
  call MPI_Finalize()

contains

  subroutine complex_sums_into_a_subarray()
    complex(kind(1d0)), pointer, asynchronous :: grid(:, :)
    complex(kind(1d0)), asynchronous :: patch(2, 3)
    complex(kind(1d0)) :: expected(5, 6)
    type(c_ptr) :: base
    type(MPI_Win) :: win
    type(MPI_Datatype) :: part
    integer :: i, peer

    call MPI_Win_allocate(30_MPI_ADDRESS_KIND * 16, 16, MPI_INFO_NULL, MPI_COMM_WORLD, base, win)
    call check_served(win%MPI_VAL)
    call c_f_pointer(base, grid, [5, 6])
    grid = 0
    patch = reshape([(cmplx(i, -i, kind(1d0)), i = 1, 6)], [2, 3])
    call MPI_Type_create_subarray(2, [5, 6], [2, 3], [1, 2], MPI_ORDER_FORTRAN, MPI_DOUBLE_COMPLEX, part)
    call MPI_Type_commit(part)

    call MPI_Win_fence(0, win)
    do peer = 0, ranks - 1
      call MPI_Accumulate(patch, 6, MPI_DOUBLE_COMPLEX, peer, origin, 1, part, MPI_SUM, win)
    end do
    call MPI_Win_fence(0, win)

    expected = 0
    expected(2:3, 3:5) = ranks * patch
    if (any(grid /= expected)) error stop "wrong complex sums"
    call MPI_Type_free(part)
    call MPI_Win_free(win)
  end subroutine

  subroutine locations_and_logicals()
    real, volatile :: best(2), mine(2), seen(2)
    logical, volatile :: flag, yes, before
    type(MPI_Win) :: pairs, flags
    type(MPI_Request) :: request

    best = [-1.0, -1.0]
    mine = [real(min(rank, 1)), real(rank)] ! all but rank 0 tie, and the lowest index wins
    flag = modulo(rank, 2) == 0
    yes = .true.
    call MPI_Win_create(best, 8_MPI_ADDRESS_KIND, 8, MPI_INFO_NULL, MPI_COMM_WORLD, pairs)
    call MPI_Win_create(flag, 4_MPI_ADDRESS_KIND, 4, MPI_INFO_NULL, MPI_COMM_WORLD, flags)
    call check_served(pairs%MPI_VAL)
    call check_served(flags%MPI_VAL)

    call MPI_Win_lock_all(0, pairs)
    call MPI_Accumulate(mine, 1, MPI_2REAL, 0, origin, 1, MPI_2REAL, MPI_MAXLOC, pairs)
    call MPI_Win_flush(0, pairs)
    call MPI_Win_lock(MPI_LOCK_EXCLUSIVE, next, 0, flags)
    call MPI_Fetch_and_op(yes, before, MPI_LOGICAL, next, origin, MPI_LXOR, flags)
    call MPI_Win_unlock(next, flags)
    call MPI_Barrier(MPI_COMM_WORLD)
    call MPI_Rget(seen, 1, MPI_2REAL, 0, origin, 1, MPI_2REAL, pairs, request)
    call MPI_Wait(request, MPI_STATUS_IGNORE)
    call MPI_Win_unlock_all(pairs)
    call MPI_Win_free(pairs)
    call MPI_Win_free(flags)

    if (any(seen /= [1.0, 1.0])) error stop "wrong location"
    if (before .neqv. modulo(next, 2) == 0) error stop "wrong fetched logical"
    if (flag .eqv. modulo(rank, 2) == 0) error stop "wrong logical"
  end subroutine

  subroutine predefined_attributes()
    type(c_ptr) :: base
    type(MPI_Win) :: win
    integer(MPI_ADDRESS_KIND) :: values(4)
    integer :: i, keys(4)
    logical :: found

    call MPI_Alloc_mem(96_MPI_ADDRESS_KIND, MPI_INFO_NULL, base)
    call create_on(base, win)
    call check_served(win%MPI_VAL)
    keys = [MPI_WIN_BASE, MPI_WIN_SIZE, MPI_WIN_DISP_UNIT, MPI_WIN_CREATE_FLAVOR]
    do i = 1, 4
      call MPI_Win_get_attr(win, keys(i), values(i), found)
      if (.not. found) error stop "an attribute is missing"
    end do
    if (values(1) /= transfer(base, origin) .or. any(values(2:) /= [96, 12, MPI_WIN_FLAVOR_CREATE])) error stop "wrong attributes"
    call MPI_Win_free(win)
  end subroutine

  subroutine create_on(base, win)
    type(c_ptr), intent(in) :: base
    type(MPI_Win), intent(out) :: win
    integer, pointer, contiguous :: memory(:)

    call c_f_pointer(base, memory, [24])
    call MPI_Win_create(memory, 96_MPI_ADDRESS_KIND, 12, MPI_INFO_NULL, MPI_COMM_WORLD, win)
  end subroutine

  include "served_f90.h"
end program
