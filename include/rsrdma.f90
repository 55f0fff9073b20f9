! The indexed calls and the notified access of rsrdma.h, for programs that use mpi_f08. Compile it with the program.
!
! Buffers must be contiguous, since an operation goes on after its call. Indices and displacements count from zero.
! On a window that rsrdma does not serve, a call sets ierror to MPI_ERR_UNSUPPORTED_OPERATION, or without one stops.
!
! SPDX-License-Identifier: MIT OR Apache-2.0
module rsrdma
  use, intrinsic :: iso_c_binding
  use mpi_f08
  implicit none
  private

  public :: RSRDMA_Win_path
  public :: RSRDMA_Get_indexed, RSRDMA_Put_indexed, RSRDMA_Accumulate_indexed, RSRDMA_Fetch_and_op_indexed
  public :: RSRDMA_Put_notify, RSRDMA_Get_notify, RSRDMA_Accumulate_notify, RSRDMA_Get_accumulate_notify
  public :: RSRDMA_Win_set_num_notify, RSRDMA_Win_get_notify_value, RSRDMA_Win_reset_notify_value, RSRDMA_Notify_wait

  integer, parameter, public :: RSRDMA_NOTIFY_COUNTERS = 64, RSRDMA_MAX_NOTIFY_COUNTERS = 128

  enum, bind(c)
    enumerator :: PUT = 0, GET, ACCUMULATE, FETCH
  end enum
  enum, bind(c)
    enumerator :: OF_WIN = 0, OF_DATATYPE, OF_OP
  end enum

  ! The structs of rsrdma.h. A handle is C's.
  type, bind(c) :: indexed_call
    integer(c_int) :: kind, flags
    type(c_ptr) :: origin, result, ranks, indices
    integer(c_int64_t) :: count, width
    integer(c_intptr_t) :: datatype, op
  end type

  type, bind(c) :: elements
    integer(c_intptr_t) :: start
    integer(c_int64_t) :: count
    integer(c_intptr_t) :: datatype
  end type

  type, bind(c) :: notified_call
    integer(c_int) :: kind, rank, counter
    type(elements) :: origin, result, target
    integer(c_intptr_t) :: op
  end type

  interface
    type(c_ptr) function dlopen(file, mode) bind(c)
      import
      character(kind=c_char), intent(in) :: file(*)
      integer(c_int), value :: mode
    end function

    type(c_funptr) function dlsym(library, name) bind(c)
      import
      type(c_ptr), value :: library
      character(kind=c_char), intent(in) :: name(*)
    end function

    integer(c_size_t) function strlen(text) bind(c)
      import
      type(c_ptr), value :: text
    end function
  end interface

  abstract interface
    integer(c_intptr_t) function convert_type(what, handle) bind(c)
      import
      integer(c_int), value :: what, handle
    end function

    type(c_ptr) function path_type(win, rank) bind(c)
      import
      integer(c_intptr_t), value :: win
      integer(c_int), value :: rank
    end function

    integer(c_int) function issue_type(call, win) bind(c)
      import
      type(c_ptr), value :: call
      integer(c_intptr_t), value :: win
    end function

    integer(c_int) function set_type(win, number) bind(c)
      import
      integer(c_intptr_t), value :: win
      integer(c_int), value :: number
    end function

    integer(c_int) function read_type(win, counter, value) bind(c)
      import
      integer(c_intptr_t), value :: win
      integer(c_int), value :: counter
      integer(c_int64_t), intent(out) :: value
    end function

    integer(c_int) function wait_type(win, counter, at_least, value) bind(c)
      import
      integer(c_intptr_t), value :: win
      integer(c_int), value :: counter
      integer(c_int64_t), value :: at_least
      type(c_ptr), value :: value
    end function
  end interface

  ! rsrdma's functions. `convert` is set last.
  procedure(convert_type), pointer :: convert => null()
  procedure(path_type), pointer :: path_of => null()
  procedure(issue_type), pointer :: issue_indexed => null(), issue_notified => null()
  procedure(set_type), pointer :: set_counters => null()
  procedure(read_type), pointer :: read_counter => null(), reset_counter => null()
  procedure(wait_type), pointer :: await_counter => null()

contains

  ! "mapped", "sm" or "ofi". It is empty if rsrdma does not serve the window, or the window has no such rank.
  function RSRDMA_Win_path(win, rank) result(path)
    type(MPI_Win), intent(in) :: win
    integer, intent(in) :: rank
    character(:), allocatable :: path
    type(c_ptr) :: text
    character(kind=c_char), pointer :: letters(:)

    path = ''
    if (.not. is_loaded()) return
    text = path_of(convert(OF_WIN, win%MPI_VAL), rank)
    if (.not. c_associated(text)) return
    call c_f_pointer(text, letters, [strlen(text)])
    path = transfer(letters, repeat(' ', size(letters)))
  end function

  ! ---- Indexed calls: one row of `width` items for each index. With `ranks`, the indices are displacements there. ----

  subroutine RSRDMA_Get_indexed(result, indices, width, datatype, win, ranks, ierror)
    type(*), dimension(..), asynchronous, target :: result
    integer(MPI_ADDRESS_KIND), intent(in) :: indices(:)
    integer, intent(in) :: width
    type(MPI_Datatype), intent(in) :: datatype
    type(MPI_Win), intent(in) :: win
    integer, intent(in), optional :: ranks(:)
    integer, intent(out), optional :: ierror

    call indexed(GET, result, result, indices, ranks, width, datatype, MPI_NO_OP, win, ierror)
  end subroutine

  subroutine RSRDMA_Put_indexed(origin, indices, width, datatype, win, ranks, ierror)
    type(*), dimension(..), intent(in), asynchronous, target :: origin
    integer(MPI_ADDRESS_KIND), intent(in) :: indices(:)
    integer, intent(in) :: width
    type(MPI_Datatype), intent(in) :: datatype
    type(MPI_Win), intent(in) :: win
    integer, intent(in), optional :: ranks(:)
    integer, intent(out), optional :: ierror

    call indexed(PUT, origin, origin, indices, ranks, width, datatype, MPI_NO_OP, win, ierror)
  end subroutine

  subroutine RSRDMA_Accumulate_indexed(origin, indices, width, datatype, op, win, ranks, ierror)
    type(*), dimension(..), intent(in), asynchronous, target :: origin
    integer(MPI_ADDRESS_KIND), intent(in) :: indices(:)
    integer, intent(in) :: width
    type(MPI_Datatype), intent(in) :: datatype
    type(MPI_Op), intent(in) :: op
    type(MPI_Win), intent(in) :: win
    integer, intent(in), optional :: ranks(:)
    integer, intent(out), optional :: ierror

    call indexed(ACCUMULATE, origin, origin, indices, ranks, width, datatype, op, win, ierror)
  end subroutine

  subroutine RSRDMA_Fetch_and_op_indexed(origin, result, indices, width, datatype, op, win, ranks, ierror)
    type(*), dimension(..), intent(in), asynchronous, target :: origin
    type(*), dimension(..), asynchronous, target :: result
    integer(MPI_ADDRESS_KIND), intent(in) :: indices(:)
    integer, intent(in) :: width
    type(MPI_Datatype), intent(in) :: datatype
    type(MPI_Op), intent(in) :: op
    type(MPI_Win), intent(in) :: win
    integer, intent(in), optional :: ranks(:)
    integer, intent(out), optional :: ierror

    call indexed(FETCH, origin, result, indices, ranks, width, datatype, op, win, ierror)
  end subroutine

  ! ---- Notified operations: MPI's own, with `counter` before the window ----

  subroutine RSRDMA_Put_notify(origin, origin_count, origin_type, rank, displacement, count, datatype, counter, win, ierror)
    type(*), dimension(..), intent(in), asynchronous, target :: origin
    integer, intent(in) :: origin_count, rank, count, counter
    type(MPI_Datatype), intent(in) :: origin_type, datatype
    integer(MPI_ADDRESS_KIND), intent(in) :: displacement
    type(MPI_Win), intent(in) :: win
    integer, intent(out), optional :: ierror

    call notified(PUT, origin, origin, [origin_count, origin_count, count], [origin_type, origin_type, datatype], &
                  rank, displacement, MPI_NO_OP, counter, win, ierror)
  end subroutine

  subroutine RSRDMA_Get_notify(result, result_count, result_type, rank, displacement, count, datatype, counter, win, ierror)
    type(*), dimension(..), asynchronous, target :: result
    integer, intent(in) :: result_count, rank, count, counter
    type(MPI_Datatype), intent(in) :: result_type, datatype
    integer(MPI_ADDRESS_KIND), intent(in) :: displacement
    type(MPI_Win), intent(in) :: win
    integer, intent(out), optional :: ierror

    call notified(GET, result, result, [result_count, result_count, count], [result_type, result_type, datatype], &
                  rank, displacement, MPI_NO_OP, counter, win, ierror)
  end subroutine

  subroutine RSRDMA_Accumulate_notify(origin, origin_count, origin_type, rank, displacement, count, datatype, op, counter, &
                                      win, ierror)
    type(*), dimension(..), intent(in), asynchronous, target :: origin
    integer, intent(in) :: origin_count, rank, count, counter
    type(MPI_Datatype), intent(in) :: origin_type, datatype
    integer(MPI_ADDRESS_KIND), intent(in) :: displacement
    type(MPI_Op), intent(in) :: op
    type(MPI_Win), intent(in) :: win
    integer, intent(out), optional :: ierror

    call notified(ACCUMULATE, origin, origin, [origin_count, origin_count, count], [origin_type, origin_type, datatype], &
                  rank, displacement, op, counter, win, ierror)
  end subroutine

  subroutine RSRDMA_Get_accumulate_notify(origin, origin_count, origin_type, result, result_count, result_type, rank, &
                                          displacement, count, datatype, op, counter, win, ierror)
    type(*), dimension(..), intent(in), asynchronous, target :: origin
    type(*), dimension(..), asynchronous, target :: result
    integer, intent(in) :: origin_count, result_count, rank, count, counter
    type(MPI_Datatype), intent(in) :: origin_type, result_type, datatype
    integer(MPI_ADDRESS_KIND), intent(in) :: displacement
    type(MPI_Op), intent(in) :: op
    type(MPI_Win), intent(in) :: win
    integer, intent(out), optional :: ierror

    call notified(FETCH, origin, result, [origin_count, result_count, count], [origin_type, result_type, datatype], &
                  rank, displacement, op, counter, win, ierror)
  end subroutine

  ! ---- Counters ----

  subroutine RSRDMA_Win_set_num_notify(win, number, ierror)
    type(MPI_Win), intent(in) :: win
    integer, intent(in) :: number
    integer, intent(out), optional :: ierror

    if (is_there(ierror)) call report(set_counters(convert(OF_WIN, win%MPI_VAL), number), ierror)
  end subroutine

  subroutine RSRDMA_Win_get_notify_value(win, counter, value, ierror)
    type(MPI_Win), intent(in) :: win
    integer, intent(in) :: counter
    integer(MPI_COUNT_KIND), intent(out) :: value
    integer, intent(out), optional :: ierror

    if (is_there(ierror)) call report(read_counter(convert(OF_WIN, win%MPI_VAL), counter, value), ierror)
  end subroutine

  subroutine RSRDMA_Win_reset_notify_value(win, counter, value, ierror)
    type(MPI_Win), intent(in) :: win
    integer, intent(in) :: counter
    integer(MPI_COUNT_KIND), intent(out) :: value
    integer, intent(out), optional :: ierror

    if (is_there(ierror)) call report(reset_counter(convert(OF_WIN, win%MPI_VAL), counter, value), ierror)
  end subroutine

  subroutine RSRDMA_Notify_wait(win, counter, at_least, ierror)
    type(MPI_Win), intent(in) :: win
    integer, intent(in) :: counter
    integer(MPI_COUNT_KIND), intent(in) :: at_least
    integer, intent(out), optional :: ierror

    if (.not. is_there(ierror)) return
    call report(await_counter(convert(OF_WIN, win%MPI_VAL), counter, max(at_least, 0_MPI_COUNT_KIND), c_null_ptr), ierror)
  end subroutine

  ! ---- Private ----

  subroutine indexed(kind, origin, result, indices, ranks, width, datatype, op, win, ierror)
    integer(c_int), intent(in) :: kind
    type(*), dimension(..), intent(in), asynchronous, target :: origin, result
    integer(MPI_ADDRESS_KIND), intent(in), contiguous, target :: indices(:)
    integer, intent(in), optional :: ranks(:)
    integer, intent(in) :: width
    type(MPI_Datatype), intent(in) :: datatype
    type(MPI_Op), intent(in) :: op
    type(MPI_Win), intent(in) :: win
    integer, intent(out), optional :: ierror
    type(indexed_call), target :: described
    integer(c_int), allocatable, target :: owners(:)

    if (.not. accepts(origin, result, win, ierror)) return
    described = indexed_call(kind, 0, c_loc(origin), c_loc(result), c_null_ptr, c_loc(indices), size(indices, kind=c_int64_t), &
                             width, convert(OF_DATATYPE, datatype%MPI_VAL), convert(OF_OP, op%MPI_VAL))
    if (present(ranks)) then
      if (size(ranks) /= size(indices)) then
        call refuse(win, MPI_ERR_COUNT, ierror)
        return
      end if
      owners = ranks
      described%ranks = c_loc(owners)
    end if
    call report(issue_indexed(c_loc(described), convert(OF_WIN, win%MPI_VAL)), ierror)
  end subroutine

  ! `counts` and `types` are those of the origin, the result and the target.
  subroutine notified(kind, origin, result, counts, types, rank, displacement, op, counter, win, ierror)
    integer(c_int), intent(in) :: kind
    type(*), dimension(..), intent(in), asynchronous, target :: origin, result
    integer, intent(in) :: counts(3), rank, counter
    type(MPI_Datatype), intent(in) :: types(3)
    integer(MPI_ADDRESS_KIND), intent(in) :: displacement
    type(MPI_Op), intent(in) :: op
    type(MPI_Win), intent(in) :: win
    integer, intent(out), optional :: ierror
    type(notified_call), target :: described
    type(elements) :: sides(3)
    integer :: i

    if (.not. accepts(origin, result, win, ierror)) return
    sides = [(elements(0, counts(i), convert(OF_DATATYPE, types(i)%MPI_VAL)), i = 1, 3)]
    sides%start = [transfer(c_loc(origin), displacement), transfer(c_loc(result), displacement), displacement]
    described = notified_call(kind, rank, counter, sides(1), sides(2), sides(3), convert(OF_OP, op%MPI_VAL))
    call report(issue_notified(c_loc(described), convert(OF_WIN, win%MPI_VAL)), ierror)
  end subroutine

  logical function accepts(origin, result, win, ierror)
    type(*), dimension(..), intent(in), asynchronous :: origin, result
    type(MPI_Win), intent(in) :: win
    integer, intent(out), optional :: ierror

    accepts = is_there(ierror)
    if (.not. accepts) return
    accepts = is_contiguous(origin) .and. is_contiguous(result)
    if (.not. accepts) call refuse(win, MPI_ERR_BUFFER, ierror)
  end function

  logical function is_there(ierror)
    integer, intent(out), optional :: ierror

    is_there = is_loaded()
    if (.not. is_there) call report(MPI_ERR_UNSUPPORTED_OPERATION, ierror)
  end function

  subroutine refuse(win, error, ierror)
    type(MPI_Win), intent(in) :: win
    integer, intent(in) :: error
    integer, intent(out), optional :: ierror

    call MPI_Win_call_errhandler(win, error)
    call report(error, ierror)
  end subroutine

  subroutine report(error, ierror)
    integer, intent(in) :: error
    integer, intent(out), optional :: ierror

    if (present(ierror)) then
      ierror = error
    else if (error == MPI_ERR_UNSUPPORTED_OPERATION) then
      error stop 'rsrdma does not serve this window; start the program by `rsrdma exec`'
    end if
  end subroutine

  ! Looks for the preloaded library or Open MPI's component among what the process has loaded.
  logical function is_loaded()
    integer(c_int), parameter :: RTLD_LAZY_NOLOAD = 5
    type(c_ptr) :: library

    is_loaded = associated(convert)
    if (is_loaded) return
    library = dlopen('librsrdma.so' // c_null_char, RTLD_LAZY_NOLOAD)
    if (.not. c_associated(library)) library = dlopen('mca_osc_rsrdma.so' // c_null_char, RTLD_LAZY_NOLOAD)
    if (.not. c_associated(library)) return
    call c_f_procpointer(named('win_path'), path_of)
    call c_f_procpointer(named('indexed'), issue_indexed)
    call c_f_procpointer(named('notified'), issue_notified)
    call c_f_procpointer(named('set_counters'), set_counters)
    call c_f_procpointer(named('notify_read'), read_counter)
    call c_f_procpointer(named('notify_reset'), reset_counter)
    call c_f_procpointer(named('notify_wait'), await_counter)
    call c_f_procpointer(named('handle_from_fortran'), convert)
    is_loaded = associated(convert)

  contains

    type(c_funptr) function named(name)
      character(*), intent(in) :: name

      named = dlsym(library, 'rsrdma_' // name // c_null_char)
    end function
  end function
end module
