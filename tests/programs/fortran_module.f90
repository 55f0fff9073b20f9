! The module of include/rsrdma.f90.
include 'rsrdma.f90'

program fortran_module
  use mpi_f08
  use rsrdma
  implicit none

  integer, parameter :: ADDRESS = MPI_ADDRESS_KIND, ROWS = 4
  real, asynchronous :: table(2, ROWS), ones(2, 3), found(2, 3)
  integer(ADDRESS) :: first, spaced(5)
  integer(MPI_COUNT_KIND) :: count
  integer :: rank, ranks, next, error
  type(MPI_Win) :: win

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks)
  next = modulo(rank + 1, ranks)
  first = ROWS * next
  table = 0
  ones = 1
  call MPI_Win_create(table, 8_ADDRESS * ROWS, 4, MPI_INFO_NULL, MPI_COMM_WORLD, win)
  call MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN)
  call check(RSRDMA_Win_path(win, next) /= '', 'the path')
  call check(RSRDMA_Win_path(win, ranks) == '', 'the path to no rank')
  call RSRDMA_Win_set_num_notify(win, 2)
  call MPI_Win_lock_all(0, win)

  spaced = first + [0, -99, 3, -99, 0]
  call RSRDMA_Accumulate_indexed(ones, spaced(::2), 2, MPI_REAL, MPI_SUM, win)
  call RSRDMA_Put_indexed(ones(:, 1), [2_ADDRESS], 2, MPI_REAL, win, ranks=[next])
  call settle()
  call check(all(table(2, :) == [2, 1, 0, 1]), 'an accumulate and a put')
  call settle()
  call RSRDMA_Fetch_and_op_indexed(ones, found, first + [2, 2, 0], 2, MPI_REAL, MPI_SUM, win)
  call settle()
  call check(all(found(1, :) == [0, 1, 2]), 'a fetch-and-op')
  call RSRDMA_Get_indexed(found, first + [0, 1, 2], 2, MPI_REAL, win)
  call settle()
  call check(all(found(1, :) == [3, 1, 2]), 'a get')

  call RSRDMA_Put_indexed(ones, [0_ADDRESS, 1_ADDRESS * ROWS * ranks], 2, MPI_REAL, win, ierror=error)
  call check(error == MPI_ERR_RMA_RANGE, 'an index out of range')
  call RSRDMA_Get_indexed(found(1, :), first + [0, 1, 2], 1, MPI_REAL, win, ierror=error)
  call check(error == MPI_ERR_BUFFER, 'a buffer with gaps')
  call RSRDMA_Get_indexed(found, first + [0, 1, 2], 2, MPI_REAL, win, [next], error)
  call check(error == MPI_ERR_COUNT, 'too few ranks')

  call RSRDMA_Put_notify(ones, 2, MPI_REAL, next, 0_ADDRESS, 2, MPI_REAL, 1, win)
  call MPI_Win_flush(next, win)
  call RSRDMA_Accumulate_notify(ones, 1, MPI_REAL, next, 0_ADDRESS, 1, MPI_REAL, MPI_SUM, 1, win)
  call RSRDMA_Get_accumulate_notify(ones, 1, MPI_REAL, found(1, 1), 1, MPI_REAL, next, 0_ADDRESS, 1, MPI_REAL, MPI_SUM, 1, win)
  call RSRDMA_Get_notify(found(2, 1), 1, MPI_REAL, next, 4_ADDRESS, 1, MPI_REAL, 0, win)
  call RSRDMA_Notify_wait(win, 1, 3_MPI_COUNT_KIND)
  call check(all(table(:, 1) == [3, 1]), 'notified writes')
  call settle()
  call check(all(found(:, 1) == 2), 'notified reads')
  call RSRDMA_Win_reset_notify_value(win, 0, count)
  call check(count == 1, 'a counter')
  call RSRDMA_Win_get_notify_value(win, 0, count)
  call check(count == 0, 'a counter that has been reset')
  call RSRDMA_Win_get_notify_value(win, 2, count, error)
  call check(error == MPI_ERR_ARG, 'a counter that does not exist')

  call MPI_Win_unlock_all(win)
  call MPI_Win_free(win)
  call MPI_Finalize()

contains

  subroutine settle()
    call MPI_Win_flush_all(win)
    call MPI_Barrier(MPI_COMM_WORLD)
    call MPI_Win_sync(win)
  end subroutine

  subroutine check(is_right, what)
    logical, intent(in) :: is_right
    character(*), intent(in) :: what

    if (is_right) return
    print '(a, i0, 2a)', 'FAILED on rank ', rank, ': ', what
    call MPI_Abort(MPI_COMM_WORLD, 1)
  end subroutine
end program
