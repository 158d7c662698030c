//! Draws how long jobs waited under each policy, and what each GPU did at the busiest time.

use warmset_placement::Time;
use warmset_placement::simulator::{Activity, Cluster, Request, Trace};

use super::{Run, report};

const WIDTH: f64 = 1000.0;
const LEFT: f64 = 130.0;
const PLOT_WIDTH: f64 = WIDTH - LEFT - 30.0;
const CHART_HEIGHT: f64 = 220.0;
const ROW_HEIGHT: f64 = 16.0;
const MAX_ROWS: usize = 16;
/// The timelines span the shortest time in which this many jobs for each row arrived.
const JOBS_PER_ROW: usize = 20;
const MAX_SPANS: usize = 5000;

const LINE_COLOURS: [&str; 9] = [
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f3c8d", "#8c564b", "#333",
];
const ACTIVITIES: [(Activity, &str, &str); 3] = [
    (Activity::Run, "run", "#9ecae1"),
    (Activity::Load, "load, while a job waits", "#f4824e"),
    (Activity::Prefetch, "prefetch", "#a1d99b"),
];

pub fn draw(trace: &Trace, cluster: &Cluster, runs: &[Run]) -> String {
    let mut page = Page {
        elements: Vec::new(),
        y: 0.0,
    };
    page.heading(&report::setting(trace, cluster));
    page.waits(runs);

    let rows = cluster.gpus.len().min(MAX_ROWS);
    let window = busiest(trace, JOBS_PER_ROW * cluster.gpus.len(), cluster.load);
    page.heading(&format!(
        "{rows} of {} GPUs at the busiest time, from {:.0} s to {:.0} s",
        cluster.gpus.len(),
        window.0,
        window.1
    ));
    let mut x = LEFT;
    for (_, label, colour) in ACTIVITIES {
        page.swatch((x, page.y + 8.0), colour, label);
        x += 180.0;
    }
    page.y += 16.0;
    for run in runs {
        page.timeline(trace, cluster, run, window);
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{0}' \
         viewBox='0 0 {WIDTH} {0}' font-family='sans-serif' font-size='11'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{1}\n</svg>\n",
        page.y + 20.0,
        page.elements.join("\n")
    )
}

/// The seconds between which `jobs` jobs arrived closest together, and then had time to run.
fn busiest(trace: &Trace, jobs: usize, load: Time) -> (f64, f64) {
    let windows = trace.requests.windows(jobs.min(trace.requests.len()));
    let span = |jobs: &&[Request]| jobs[jobs.len() - 1].arrival.saturating_sub(jobs[0].arrival);
    let jobs = windows.min_by_key(span).unwrap_or_default();
    let from = jobs.first().map_or(0.0, |job| job.arrival.as_secs_f64());
    let ends = jobs
        .iter()
        .map(|job| (job.arrival + load + job.run).as_secs_f64());
    (from, ends.fold(from + 1.0, f64::max))
}

struct Page {
    elements: Vec<String>,
    /// How far down it has been drawn.
    y: f64,
}

impl Page {
    fn text(&mut self, (x, y): (f64, f64), attributes: &str, text: &str) {
        let text = escape(text);
        (self.elements).push(format!(
            "<text x='{x:.1}' y='{y:.1}' {attributes}>{text}</text>"
        ));
    }

    fn heading(&mut self, text: &str) {
        self.text(
            (20.0, self.y + 28.0),
            "font-size='14' font-weight='bold'",
            text,
        );
        self.y += 40.0;
    }

    fn swatch(&mut self, (x, y): (f64, f64), colour: &str, label: &str) {
        let top = y - 9.0;
        (self.elements).push(format!(
            "<rect x='{x}' y='{top}' width='10' height='10' fill='{colour}'/>"
        ));
        self.text((x + 15.0, y), "", label);
    }

    fn rule(&mut self, from: (f64, f64), to: (f64, f64)) {
        let path = format!("M{:.1} {:.1}L{:.1} {:.1}", from.0, from.1, to.0, to.1);
        self.elements
            .push(format!("<path d='{path}' stroke='#ddd'/>"));
    }

    /// The share of jobs that waited no longer than each time, on a logarithmic axis from 0.1 s.
    fn waits(&mut self, runs: &[Run]) {
        let (top, width) = (self.y + 10.0, PLOT_WIDTH - 200.0);
        let bottom = top + CHART_HEIGHT;
        let longest = runs.iter().flat_map(|run| &run.replay.waits).max();
        let longest = longest.map_or(0.0, Time::as_secs_f64);
        let last_decade = (0..20).find(|&n| 10_f64.powi(n) >= longest).unwrap_or(20);
        let x = |seconds: f64| {
            LEFT + width * (seconds.max(0.1).log10() + 1.0) / f64::from(last_decade + 1)
        };
        let y = |percent: f64| bottom - CHART_HEIGHT * percent / 100.0;

        for seconds in (-1..=last_decade).map(|decade| 10_f64.powi(decade)) {
            self.rule((x(seconds), top), (x(seconds), bottom));
            self.text(
                (x(seconds), bottom + 15.0),
                "text-anchor='middle'",
                &format!("{seconds} s"),
            );
        }
        for percent in [0.0, 25.0, 50.0, 75.0, 100.0] {
            self.rule((LEFT, y(percent)), (LEFT + width, y(percent)));
            self.text(
                (LEFT - 6.0, y(percent) + 4.0),
                "text-anchor='end'",
                &format!("{percent}%"),
            );
        }
        let caption = "the share of jobs that waited no longer than this";
        self.text(
            (LEFT + width / 2.0, bottom + 32.0),
            "text-anchor='middle'",
            caption,
        );

        let mut legend_y = top + 10.0;
        for (run, colour) in runs.iter().zip(LINE_COLOURS.iter().cycle()) {
            let mut waits = run.replay.waits.clone();
            waits.sort_unstable();
            let points = (0..=500_u16).map(|step| {
                let wait = waits[(waits.len() - 1) * usize::from(step) / 500];
                format!(
                    "{:.1},{:.1}",
                    x(wait.as_secs_f64()),
                    y(f64::from(step) / 5.0)
                )
            });
            self.elements.push(format!(
                "<polyline points='{}' fill='none' stroke='{colour}' stroke-width='2'/>",
                points.collect::<Vec<_>>().join(" ")
            ));
            let mean = run.replay.summary().mean_wait_seconds;
            let label = format!("{}: mean {mean:.1} s", run.name);
            self.swatch((LEFT + width + 20.0, legend_y), colour, &label);
            legend_y += 18.0;
        }
        self.y = bottom + 36.0;
    }

    fn timeline(&mut self, trace: &Trace, cluster: &Cluster, run: &Run, (from, until): (f64, f64)) {
        self.text((20.0, self.y + 16.0), "font-weight='bold'", &run.name);
        self.y += 22.0;
        let mut tops = Vec::new();
        for (index, gpu) in cluster.gpus.iter().take(MAX_ROWS).enumerate() {
            let label = format!("{:.14} {index}", gpu.product);
            self.text((LEFT - 6.0, self.y + 11.0), "text-anchor='end'", &label);
            self.rule((LEFT, self.y + 7.0), (LEFT + PLOT_WIDTH, self.y + 7.0));
            tops.push(self.y);
            self.y += ROW_HEIGHT;
        }
        let x = |time: Time| {
            LEFT + PLOT_WIDTH * ((time.as_secs_f64() - from) / (until - from)).clamp(0.0, 1.0)
        };
        let shown = (run.replay.spans.iter())
            .filter(|span| span.gpu < tops.len() && x(span.from) < x(span.until));
        for span in shown.take(MAX_SPANS) {
            let (left, top, width) = (x(span.from), tops[span.gpu], x(span.until) - x(span.from));
            let style = ACTIVITIES.iter().find(|style| style.0 == span.activity);
            let (_, activity, colour) = style.unwrap_or(&ACTIVITIES[0]);
            let model = &trace.models[span.model];
            self.elements.push(format!(
                "<rect x='{left:.1}' y='{top}' width='{width:.1}' height='14' fill='{colour}' \
                 stroke='white' stroke-width='0.5'><title>{}: {activity}</title></rect>",
                escape(model)
            ));
            if u8::try_from(model.len()).is_ok_and(|bytes| f64::from(bytes) * 5.5 + 3.0 < width) {
                self.text((left + 2.0, top + 10.0), "font-size='8'", model);
            }
        }
    }
}

/// Names come from the user's file. XML has no way to write most control characters at all.
fn escape(text: &str) -> String {
    (warmset_core::message(text).replace(['\u{fffe}', '\u{ffff}'], " "))
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}
