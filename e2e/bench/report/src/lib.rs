//! What a benchmark found, as Markdown tables or as JSON.

use std::fmt;

use serde_json::{Map, Value, json};

pub struct Report {
    /// What was run, and on what.
    pub setting: String,
    pub tables: Vec<Table>,
}

pub struct Table {
    title: String,
    columns: Vec<String>,
    rows: Vec<(String, Vec<f64>)>,
}

impl Report {
    pub fn print(&self, as_json: bool) {
        if as_json {
            println!("{:#}", self.to_json());
        } else {
            print!("{self}");
        }
    }

    fn to_json(&self) -> Value {
        let tables: Vec<_> = self.tables.iter().map(Table::to_json).collect();
        json!({"setting": self.setting, "tables": tables})
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}", self.setting)?;
        (self.tables.iter()).try_for_each(|table| write!(f, "\n{table}"))
    }
}

impl Table {
    /// The title heads the column of the rows' names.
    pub fn new(title: impl Into<String>, columns: &[impl AsRef<str>]) -> Self {
        Self {
            title: title.into(),
            columns: columns.iter().map(|name| name.as_ref().into()).collect(),
            rows: Vec::new(),
        }
    }

    /// # Panics
    ///
    /// Unless there is one value for each column.
    pub fn row(&mut self, name: impl Into<String>, values: &[f64]) {
        assert_eq!(values.len(), self.columns.len(),);
        self.rows.push((name.into(), values.to_vec()));
    }

    fn to_json(&self) -> Value {
        let rows = self.rows.iter().map(|(name, values)| {
            let values = values.iter().map(|&value| value.into());
            let cells: Map<_, _> = self.columns.iter().cloned().zip(values).collect();
            (name.clone(), cells.into())
        });
        json!({"title": self.title, "rows": rows.collect::<Map<_, _>>()})
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let heading = (&self.title, self.columns.clone());
        let rows = (self.rows.iter())
            .map(|(name, values)| (name, values.iter().copied().map(figure).collect()));
        let lines: Vec<_> = std::iter::once(heading).chain(rows).collect();

        let width = |texts: &mut dyn Iterator<Item = &String>| {
            texts.map(|text| text.chars().count()).fold(3, usize::max)
        };
        let name_width = width(&mut lines.iter().map(|(name, _)| *name));
        let widths: Vec<_> = (0..self.columns.len())
            .map(|column| width(&mut lines.iter().map(|(_, cells)| &cells[column])))
            .collect();

        for (index, (name, cells)) in lines.iter().enumerate() {
            write!(f, "| {name:<name_width$} |")?;
            for (cell, width) in cells.iter().zip(&widths) {
                write!(f, " {cell:>width$} |")?;
            }
            if index == 0 {
                write!(f, "\n| {:-<name_width$} |", "")?;
                for width in &widths {
                    write!(f, " {:->width$} |", ":")?;
                }
            }
            writeln!(f)?;
        }
        Ok(())
    }
}

/// Three significant digits, or a whole number in full.
fn figure(value: f64) -> String {
    let thresholds = [100.0, 10.0, 1.0, 0.1, 0.01];
    let decimals = if value.fract() == 0.0 {
        0
    } else {
        let above = thresholds.iter().filter(|&&step| step > value.abs());
        above.count()
    };
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_aligned_markdown_and_its_json_is_not_rounded() {
        let mut table = Table::new("ms", &["ours", "peer"]);
        table.row("median", &[0.012_345, 12_345.6]);
        table.row("worst", &[6.0, 45.678]);
        let expected = "\
            | ms     |   ours |  peer |\n\
            | ------ | -----: | ----: |\n\
            | median | 0.0123 | 12346 |\n\
            | worst  |      6 |  45.7 |\n";
        assert_eq!(table.to_string(), expected);
        assert_eq!(table.to_json()["rows"]["worst"]["peer"], 45.678);
    }
}
