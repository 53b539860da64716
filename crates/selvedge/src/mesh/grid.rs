//! The measured paths as a matrix, with one result for each ordered pair of nodes.

use std::collections::HashMap;

use selvedge_api::mesh::{Mesh, Path};
use selvedge_model::Family;

/// Ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cell {
    Same,
    Unknown,
    /// The round-trip time in microseconds.
    Works(u32),
    /// Small packets pass, but full-size packets are lost.
    SmallOnly,
    Fails,
}

pub struct Grid<'a> {
    pub mesh: &'a Mesh,
    /// For each pair, the worst result of its IP families, and that family if the other one did better.
    cells: Vec<(Cell, Option<Family>)>,
}

impl<'a> Grid<'a> {
    pub fn new(mesh: &'a Mesh) -> Self {
        let size = mesh.nodes.len();
        let numbers = HashMap::<_, _>::from_iter(mesh.nodes.iter().map(|row| &row.node).zip(0..));
        let mut cells = vec![(Cell::Unknown, None); size * size];
        for (from, row) in mesh.nodes.iter().enumerate() {
            for paths in row.paths.chunk_by(|one, other| one.to == other.to) {
                let (Some(to), Some(worst)) =
                    (numbers.get(&paths[0].to), paths.iter().max_by_key(|path| cell(path)))
                else {
                    continue;
                };
                let differs = paths
                    .iter()
                    .any(|path| std::mem::discriminant(&cell(path)) != std::mem::discriminant(&cell(worst)));
                cells[from * size + to] = (cell(worst), differs.then(|| Family::of(worst.address)));
            }
            cells[from * size + from] = (Cell::Same, None);
        }
        Self { mesh, cells }
    }

    pub fn size(&self) -> usize {
        self.mesh.nodes.len()
    }

    pub fn name(&self, number: usize) -> &'a str {
        self.mesh.nodes[number].node.as_str()
    }

    pub fn cell(&self, from: usize, to: usize) -> Cell {
        self.cells[from * self.size() + to].0
    }

    /// The IP family that the pair's result applies to, or None if it applies to all.
    pub fn only_in(&self, from: usize, to: usize) -> Option<Family> {
        self.cells[from * self.size() + to].1
    }

    pub fn pairs(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let size = self.size();
        (0..size).flat_map(move |from| (0..size).map(move |to| (from, to)))
    }

    /// The sorted round-trip times of the `pairs` that work.
    pub fn times(&self, pairs: impl Iterator<Item = (usize, usize)>) -> Vec<u32> {
        let mut times = Vec::from_iter(pairs.filter_map(|(from, to)| {
            if let Cell::Works(time) = self.cell(from, to) { Some(time) } else { None }
        }));
        times.sort_unstable();
        times
    }
}

fn cell(path: &Path) -> Cell {
    match (path.round_trip_microseconds, path.full_size) {
        (None, _) => Cell::Fails,
        (_, Some(false)) => Cell::SmallOnly,
        (Some(time), _) => Cell::Works(time),
    }
}
