//! What something costs at two sizes of the fleet.

use warmset_bench_report::Table;

/// Named figures, at one size.
pub type Costs = Vec<(String, f64)>;

pub fn growth(title: &str, sizes: [u32; 2], small: &Costs, large: &Costs) -> Table {
    let [few, many] = sizes.map(|gpus| format!("{gpus} GPUs"));
    let mut table = Table::new(title, &[&few, &many, "growth"]);
    for ((name, small), (_, large)) in small.iter().zip(large) {
        table.row(name, &[*small, *large, large / small]);
    }
    table
}
