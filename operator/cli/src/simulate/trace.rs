//! Reads a trace from a CSV file, as a program or a spreadsheet saved it.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use csv::{Reader, ReaderBuilder, StringRecord, Trim};
use warmset_placement::Time;
use warmset_placement::simulator::{BatchSize, Request, Trace};

use super::{MAX_JOBS, MAX_SECONDS};
use crate::input;

const COLUMNS: [&str; 3] = ["arrival_s", "model", "run_s"];
/// A row that has a number of requests is a batch. Its parallelism is 1 unless it says otherwise.
const BATCH_COLUMNS: [&str; 2] = ["batch_requests", "batch_parallelism"];
/// No simulated fleet has more GPUs.
const MAX_PARALLELISM: u32 = 10_000;
const MAX_BYTES: u64 = 512 << 20;
/// How far down the header may be, below a title or comments.
const MAX_HEADER_LINE: usize = 32;
/// Unix times fit, in seconds. In milliseconds they do not, and are refused rather than misread.
const MAX_ARRIVAL_SECONDS: f64 = 1e11;

pub fn read(path: &Path) -> Result<Trace> {
    let too_large = || format!("it is over the limit of {} MiB", MAX_BYTES >> 20);
    let bytes = input::read(path, MAX_BYTES)?.with_context(too_large)?;
    parse(&decode(&bytes).replace("\r\n", "\n").replace('\r', "\n"))
}

/// UTF-8, UTF-16 with a byte order mark, or else Windows-1252, in which Excel saves CSV files.
fn decode(bytes: &[u8]) -> String {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => text.into_owned(),
        _ => encoding_rs::WINDOWS_1252.decode(bytes).0.into_owned(),
    }
}

struct Header {
    /// From 1.
    line: usize,
    delimiter: u8,
    fields: StringRecord,
    /// Where each of [`COLUMNS`] is.
    positions: [usize; 3],
    batch_positions: [Option<usize>; 2],
}

fn reader(text: &str, delimiter: u8) -> Reader<&[u8]> {
    (ReaderBuilder::new().has_headers(false).flexible(true))
        .trim(Trim::All)
        .delimiter(delimiter)
        .from_reader(text.as_bytes())
}

fn find_header(text: &str) -> Result<Header> {
    let letters = |name: &str| {
        name.replace(|c: char| !c.is_alphanumeric(), "")
            .to_lowercase()
    };
    for (text, line) in text.lines().zip(1..=MAX_HEADER_LINE) {
        for &delimiter in b",;\t|" {
            let Some(Ok(fields)) = reader(text, delimiter).records().next() else {
                continue;
            };
            let find = |column: &str| {
                let named = (0..fields.len()).filter(|&n| letters(&fields[n]) == letters(column));
                named.collect::<Vec<_>>()
            };
            let found = COLUMNS.map(find);
            if found.iter().all(|found| !found.is_empty()) {
                if let Some(twice) = found.iter().position(|found| found.len() > 1) {
                    bail!("line {line}: two columns are named {}", COLUMNS[twice]);
                }
                let positions = found.map(|found| found[0]);
                return Ok(Header {
                    line,
                    delimiter,
                    batch_positions: BATCH_COLUMNS.map(|column| find(column).first().copied()),
                    fields,
                    positions,
                });
            }
        }
    }
    bail!(
        "it needs a header line that names the columns {}",
        COLUMNS.join(", ")
    )
}

fn parse(text: &str) -> Result<Trace> {
    let header = find_header(text)?;
    let body = text
        .splitn(header.line + 1, '\n')
        .nth(header.line)
        .unwrap_or_default();
    let mut rows = Vec::new();
    let mut ids = HashMap::new();
    let mut models = Vec::new();
    for record in reader(body, header.delimiter).records() {
        let record = record?;
        let is_comment = record[0].starts_with('#') && record.iter().skip(1).all(str::is_empty);
        if is_comment || record.iter().all(str::is_empty) || record == header.fields {
            continue;
        }
        let (arrival, model, run, batch) = row(&header, &record).with_context(|| {
            // The reader's position is before any empty lines that it skipped.
            let start = record.position().map_or(0, csv::Position::byte);
            let rest = body[start.try_into().unwrap_or(0)..].trim_start_matches('\n');
            format!(
                "line {}",
                text[..text.len() - rest.len()].matches('\n').count() + 1
            )
        })?;
        let model = *ids.entry(model.to_owned()).or_insert_with(|| {
            models.push(model.to_owned());
            models.len() - 1
        });
        rows.push(Request {
            arrival,
            model,
            run,
            batch,
        });
        ensure!(
            rows.len() <= MAX_JOBS as usize,
            "it has over {MAX_JOBS} jobs"
        );
    }
    rows.sort_by_key(|request| request.arrival);
    let first = rows.first().context("it has no jobs")?.arrival;
    for request in &mut rows {
        request.arrival -= first;
    }
    Ok(Trace {
        models,
        requests: rows,
    })
}

fn row<'r>(
    header: &Header,
    record: &'r StringRecord,
) -> Result<(Time, &'r str, Time, Option<BatchSize>)> {
    ensure!(
        record.iter().skip(header.fields.len()).all(str::is_empty),
        "it has more fields than the header: quote any field that holds the separator"
    );
    let field = |column: usize| {
        let text = record.get(header.positions[column]).unwrap_or_default();
        ensure!(!text.is_empty(), "{} is empty", COLUMNS[column]);
        ensure!(
            !text.contains('\n'),
            "{} runs over the line: close its quote",
            COLUMNS[column]
        );
        Ok(text)
    };
    let time = |column: usize, max: f64| {
        let text = field(column)?;
        ensure!(
            !is_ambiguous(text, header.delimiter),
            "{} is {text:?}, which may hold thousands or decimals: save the file with commas \
             between fields, a decimal point and no thousands separator",
            COLUMNS[column]
        );
        seconds(text, max).with_context(|| {
            format!(
                "{} is {:?}: write seconds from 0 to {max}, as in 1234.5",
                COLUMNS[column],
                text.chars().take(40).collect::<String>()
            )
        })
    };
    let count = |column: usize| {
        let text = header.batch_positions[column].and_then(|at| record.get(at));
        (text
            .filter(|text| !text.is_empty())
            .map(str::parse::<NonZeroU32>)
            .transpose())
        .with_context(|| {
            format!(
                "{} must be empty, or a whole number from 1 to {}",
                BATCH_COLUMNS[column],
                u32::MAX
            )
        })
    };
    let parallelism = count(1)?.map_or(1, |it| it.get().min(MAX_PARALLELISM) as usize);
    let batch = count(0)?.map(|requests| BatchSize {
        requests: requests.get().into(),
        parallelism,
    });
    Ok((
        time(0, MAX_ARRIVAL_SECONDS)?,
        field(1)?,
        time(2, MAX_SECONDS)?,
        batch,
    ))
}

/// Whether a mark in the number may group thousands. Files with semicolons come from where the
/// decimal mark is a comma, so there the point is in doubt, and elsewhere the comma.
fn is_ambiguous(text: &str, delimiter: u8) -> bool {
    let mark = if delimiter == b';' { '.' } else { ',' };
    text.split_once(mark)
        .is_some_and(|(whole, rest)| whole.len() <= 3 && !whole.starts_with('0') && rest.len() == 3)
}

fn seconds(text: &str, max: f64) -> Option<Time> {
    let number: f64 = text.replace(',', ".").parse().ok()?;
    (0.0..=max)
        .contains(&number)
        .then(|| Time::from_secs_f64(number.abs()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "arrival_s,model,run_s\n0,café,1.5\n7,b,2\n";

    #[test]
    fn a_file_as_people_save_it_reads_as_the_clean_one() {
        let clean = parse(CLEAN).unwrap();
        assert_eq!(clean.models, ["café", "b"]);
        assert_eq!(clean.requests[0].run, Time::from_millis(1500));
        assert_eq!(clean.requests[1].arrival, Time::from_secs(7));

        let utf16 = format!("\u{feff}{CLEAN}");
        let files: [Vec<u8>; 6] = [
            utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            utf16.into(),
            b"arrival_s,model,run_s\n0,caf\xe9,1.5\n7,b,2".into(),
            "My jobs\n\nArrival (s);Model;Run (s)\n0;café;1,5\n;;\n7;b;2;\n".into(),
            "user\trun_s\tmodel\tarrival_s\nx\t1.5\t\"café\"\t1700000000\ny\t2\tb\t1700000007"
                .into(),
            "arrival_s, model, run_s\n# a note\n0, café, 1.5\n\n7e0, b, 2.0\n".into(),
        ];
        for file in files {
            assert_eq!(parse(&decode(&file)).unwrap(), clean);
        }
    }

    #[test]
    fn beside_semicolons_a_comma_is_decimal_and_a_point_may_be_thousands() {
        let run =
            |text| parse(&format!("arrival_s;model;run_s\n0;a;{text}")).map(|t| t.requests[0].run);
        assert_eq!(run("1,250").unwrap(), Time::from_millis(1250));
        assert!(run("1.250").is_err());
    }

    #[test]
    fn a_row_with_a_number_of_requests_is_a_batch() {
        let batch = |cells| {
            let text =
                format!("arrival_s,model,run_s,batch_requests,batch_parallelism\n0,a,9{cells}");
            parse(&text).map(|trace| {
                trace.requests[0]
                    .batch
                    .map(|it| (it.requests, it.parallelism))
            })
        };
        assert_eq!(batch(",500,4").unwrap(), Some((500, 4)));
        assert_eq!(batch(",500").unwrap(), Some((500, 1)));
        assert_eq!(batch(",,").unwrap(), None);
        let error = format!("{:#}", batch(",500,0").unwrap_err());
        assert!(
            error.starts_with("line 2: batch_parallelism must be"),
            "{error}"
        );
    }

    #[test]
    fn a_bad_row_is_refused_by_line_and_column() {
        for (row, cause) in [
            ("1,a,soon", "run_s is \"soon\""),
            ("-1,a,1", "arrival_s is \"-1\""),
            ("1,a,NaN", "run_s is \"NaN\""),
            ("\"1,234\",a,1", "arrival_s is \"1,234\""),
            ("1,,1", "model is empty"),
            ("1,a", "run_s is empty"),
            ("1,a,1,5", "it has more fields"),
            ("1,\"a,1\n2,b\",1", "model runs over the line"),
        ] {
            let error = format!("{:#}", parse(&format!("{CLEAN}\n{row}\n")).unwrap_err());
            assert!(error.starts_with(&format!("line 5: {cause}")), "{error}");
        }
    }
}
