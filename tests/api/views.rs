//! Elements that do not lie side by side.

use rsrdma::{ErrorKind, Layout, Result, mpi::traits::*, op::Sum};

use crate::{Ranks, Scenarios, scenarios};

#[cfg(not(feature = "ndarray"))]
pub const ALL: Scenarios = scenarios![layouts_select_on_both_sides, bad_layouts_are_refused];
#[cfg(feature = "ndarray")]
pub const ALL: Scenarios =
    scenarios![layouts_select_on_both_sides, bad_layouts_are_refused, arrays_of_any_strides];

fn layouts_select_on_both_sides(ranks: &Ranks) -> Result<()> {
    let mut window = ranks.allocate::<i32>(13)?;
    let pairs = Layout::strided(&window, 2, 2, 5)?;
    let square = Layout::subarray(&window, [3, 4], [1..3, 1..3])?;
    let shuffled = Layout::indexed(&window, &[3, 0, 4, 1])?;
    let nothing = Layout::subarray(&window, [3, 4], [3..3, 0..4])?;
    assert_eq!([&pairs, &square, &shuffled, &nothing].map(Layout::span), [7, 11, 5, 0]);

    let (numbers, to): (Vec<i32>, _) = ((100..112).collect(), ranks.right);
    window.fence(|epoch| {
        epoch.put(pairs.of(&numbers), to, square.at(2))?;
        epoch.put(nothing.of(&[]), to, nothing.at(13))?;
        epoch.accumulate(square.of(&numbers), to, shuffled.at(0), Sum)
    })?;
    let expected = [106, 110, 0, 105, 109, 0, 0, 100, 101, 0, 0, 105, 106];
    window.local(|part| assert_eq!(part, expected))?;
    ranks.world.barrier();

    let mut scattered = [-1; 6];
    window.lock_all(|epoch| {
        let request =
            epoch.rget_accumulate(&[1; 4], shuffled.of(&mut scattered), to, square.at(2), Sum)?;
        assert_eq!(*request.wait()?.1.into_inner(), [101, 106, -1, 100, 105, -1]);
        Ok(())
    })?;

    // Elements that MPI knows only as bytes.
    let mut window = ranks.builder().create((0..9).map(|i| [i, i, 7]).collect::<Vec<[u8; 3]>>())?;
    let (thirds, listed) =
        (Layout::strided(&window, 3, 1, 3)?, Layout::indexed(&window, &[2, 1, 0])?);
    let mut items = [[0; 3]; 3];
    window.fence(|epoch| epoch.get(listed.of(&mut items), to, thirds.at(2)))?;
    assert_eq!(items, [[8, 8, 7], [5, 5, 7], [2, 2, 7]]);
    Ok(())
}

fn bad_layouts_are_refused(ranks: &Ranks) -> Result<()> {
    let mut window = ranks.allocate::<u32>(10)?;
    let (huge, spans) = (usize::MAX / 2, "it spans more than an address space");
    for (layout, reason) in [
        (Layout::strided(&window, 2, 3, 2), "blocks of 3 overlap at stride 2"),
        (Layout::strided(&window, 4, 1, huge), spans),
        (Layout::strided(&window, 1, huge, 0), spans),
        (Layout::indexed(&window, &[4, 1, 4]), "index 4 occurs twice"),
        (Layout::indexed(&window, &[usize::MAX]), spans),
        (Layout::subarray(&window, [3, 4], [0..3, 2..5]), "2..5 leaves axis 1 of length 4"),
        (Layout::subarray(&window, [huge, 4], [0..1, 0..1]), spans),
    ] {
        assert_eq!(layout.unwrap_err(), ErrorKind::Layout(reason.into()).into());
    }

    let column = Layout::strided(&window, 3, 1, 4)?;
    window.fence(|epoch| {
        let outside = ErrorKind::OutOfRange { rank: 0, index: 2, span: 9, len: 10 }.into();
        assert_eq!(epoch.put(&[1; 3], 0, column.at(2)), Err(outside));
        let mismatch = ErrorKind::LengthMismatch { buffer: 4, selected: 3 }.into();
        assert_eq!(epoch.put(&[1; 4], 0, column.at(0)), Err(mismatch));
        assert_eq!(
            epoch.put(column.of(&[1; 8]), 0, 0),
            Err(ErrorKind::BufferTooShort { span: 9, len: 8 }.into())
        );
        Ok(())
    })?;
    window.local(|part| assert_eq!(part, [0; 10]))
}

#[cfg(feature = "ndarray")]
fn arrays_of_any_strides(ranks: &Ranks) -> Result<()> {
    use ndarray::{Array, array, s};

    let mut window = ranks.allocate::<i32>(16)?;
    let (matrix, row, to) = (array![[1, 2, 3], [4, 5, 6]], array![7, 8], ranks.right);
    window.fence(|epoch| {
        epoch.put(matrix.t(), to, 0)?;
        epoch.put(matrix.slice(s![..;-1, ..;-2]), to, 6)?;
        epoch.put(row.broadcast((2, 2)).unwrap(), to, 10)?;
        epoch.put(matrix.slice(s![1, 1..]), to, 14)?;
        epoch.put(matrix.slice(s![..0, ..;2]), to, 16)
    })?;
    window.local(|part| assert_eq!(part, [1, 4, 2, 5, 3, 6, 6, 4, 3, 1, 7, 8, 7, 8, 5, 6]))?;

    let mut field = Array::zeros((2, 3)).into_dyn();
    window.fence(|epoch| epoch.get(field.slice_mut(s![..;-1, 1..]).into_dyn(), to, 0))?;
    assert_eq!(field, array![[0, 2, 5], [0, 1, 4]].into_dyn());
    Ok(())
}

pub fn beyond_a_c_int(ranks: &Ranks) -> Result<()> {
    const LEN: usize = (1 << 31) + 5;
    let marks = [0, (1 << 30) - 1, 1 << 30, (1 << 31) - 1, 1 << 31, LEN - 1];
    let mut window = ranks.allocate::<u8>(if ranks.me == 1 { LEN + 2 } else { 0 })?;
    let mut data = vec![0; if ranks.me == 0 { LEN } else { 0 }];
    if ranks.me == 0 {
        marks.iter().zip(1..).for_each(|(&index, mark)| data[index] = mark);
    }
    window.fence(|epoch| epoch.put(&data, 1, 1))?;
    window.fence(|epoch| epoch.accumulate(&data, 1, 1, Sum))?;
    data.fill(9);
    window.fence(|epoch| epoch.get(&mut data, 1, 1))?;
    let doubled = |bytes: &[u8]| assert_eq!(marks.map(|index| bytes[index]), [2, 4, 6, 8, 10, 12]);
    window.local(|part| match ranks.me {
        0 => doubled(&data),
        _ => {
            doubled(&part[1..]);
            assert_eq!([part[0], part[LEN - 1], part[LEN + 1]], [0; 3]);
        }
    })
}
