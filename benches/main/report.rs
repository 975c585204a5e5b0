//! Collects a row's samples, and prints them with their targets.

use std::collections::BTreeSet;

use crate::measure::Sample;

type Metric = fn(&Sample) -> Option<f64>;

const VALUE: Metric = |sample| Some(sample.value);
const CPU: Metric = |sample| sample.cpu_micros;
const PEAK: Metric = |sample| sample.peak_mib;
const DETAILS: [(&str, Metric); 5] = [
    ("p50 ms", |sample| sample.p50_ms),
    ("p99 ms", |sample| sample.p99_ms),
    ("CPU µs each", CPU),
    ("Peak MiB", PEAK),
    ("Flushes each", |sample| sample.flushes),
];

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    None,
}

/// A target for a figure, or for its ratio to a baseline.
pub struct Check {
    figure: String,
    baseline: Option<String>,
    target: Target,
    cost: Option<Cost>,
    /// Another figure, and the share of it that is enough whatever the target asks.
    ceiling: Option<(String, f64)>,
}

/// What a check judges in place of the figure itself.
#[derive(Clone, Copy)]
struct Cost {
    name: &'static str,
    metric: Metric,
    unit: &'static str,
}

impl Check {
    /// Has no target.
    pub fn shown(figure: &str) -> Self {
        let figure = figure.into();
        Self { figure, baseline: None, target: Target::None, cost: None, ceiling: None }
    }

    pub fn limit(figure: &str, most: f64) -> Self {
        Self { target: Target::AtMost(most), ..Self::shown(figure) }
    }

    /// A baseline that was recorded as `name (settings)` counts with its fastest settings, or where
    /// a cost is judged, with its cheapest.
    pub fn ratio(figure: &str, baseline: &str, target: Target) -> Self {
        Self { baseline: Some(baseline.into()), target, ..Self::shown(figure) }
    }

    /// Lowers an `AtLeast` ratio to `share` of the figure `ceiling`, if that is less.
    pub fn or_near(self, ceiling: &str, share: f64) -> Self {
        Self { ceiling: Some((ceiling.into(), share)), ..self }
    }

    /// Judges the server's CPU time instead.
    pub fn on_cpu(self) -> Self {
        Self { cost: Some(Cost { name: "CPU", metric: CPU, unit: "µs" }), ..self }
    }

    /// Judges the server's peak memory instead.
    pub fn on_memory(self) -> Self {
        Self { cost: Some(Cost { name: "peak memory", metric: PEAK, unit: "MiB" }), ..self }
    }
}

#[derive(Default)]
pub struct Figures {
    /// The one that is running, from 1.
    pub repeat: u32,
    all: Vec<Figure>,
    notes: BTreeSet<String>,
}

struct Figure {
    name: String,
    /// Never empty.
    samples: Vec<Sample>,
}

impl Figures {
    pub fn record(&mut self, name: &str, sample: Sample) {
        eprintln!("  {name}: {} {}", number(sample.value), sample.unit);
        match self.all.iter_mut().find(|figure| figure.name == name) {
            Some(figure) => figure.samples.push(sample),
            None => self.all.push(Figure { name: name.into(), samples: vec![sample] }),
        }
    }

    /// Adds a line below the tables, once.
    pub fn note(&mut self, note: String) {
        self.notes.insert(note);
    }

    pub fn tables(&self, checks: &[Check]) -> String {
        let verdicts = checks.iter().map(|check| self.verdict(check));
        let headings = ["Work", "Figure", "Baseline", "Its figure", "Ratio", "Target", "Result"];
        let details = ["Work", "Median", "Range"].into_iter().chain(DETAILS.map(|(name, _)| name));
        let details = table(details, self.all.iter().map(Figure::details));
        let notes = self.notes.iter().map(|note| format!("- {note}\n")).collect();
        [table(headings, verdicts), details, notes].join("\n").trim_end().to_owned() + "\n"
    }

    fn best(&self, name: &str, cost: Option<Cost>) -> Option<&Figure> {
        let named = self.all.iter().filter(|figure| figure.name.split(" (").next() == Some(name));
        let merit = |figure: &Figure| match cost {
            Some(cost) => -figure.median(cost.metric).unwrap_or(f64::INFINITY),
            None => figure.median(VALUE).unwrap_or_default(),
        };
        named.max_by(|a, b| merit(a).total_cmp(&merit(b)))
    }

    fn verdict(&self, check: &Check) -> Vec<String> {
        let metric = check.cost.map_or(VALUE, |cost| cost.metric);
        let suffix = check.cost.map(|cost| format!(", {}", cost.name)).unwrap_or_default();
        let figure = self.best(&check.figure, check.cost);
        let baseline = check.baseline.as_deref().and_then(|name| self.best(name, check.cost));
        let median = |figure: Option<&Figure>| figure?.median(metric);
        let unit = |figure: &Figure| check.cost.map_or(figure.samples[0].unit, |cost| cost.unit);
        let shown = |figure| Some(format!("{} {}", number(median(figure)?), unit(figure?)));
        let ratio = median(figure).zip(median(baseline)).map(|(ours, theirs)| ours / theirs);
        let (judged, target_unit) = match check.baseline {
            Some(_) => (ratio, "x".to_owned()),
            None => (
                median(figure),
                format!(" {}", figure.map_or(check.cost.map_or("", |cost| cost.unit), unit)),
            ),
        };
        let near = check.ceiling.as_ref().and_then(|(name, share)| {
            let enough = share * median(self.best(name, check.cost))? / median(baseline)?;
            Some((enough, format!("≥ {enough:.2}x, which is {share}x {name}")))
        });
        let (target, met) = match check.target {
            Target::AtLeast(least)
                if let Some((enough, target)) = near
                    && enough < least =>
            {
                (target, judged >= Some(enough))
            }
            Target::AtLeast(least) => (format!("≥ {least}{target_unit}"), judged >= Some(least)),
            Target::AtMost(most) => (format!("≤ {most}{target_unit}"), judged <= Some(most)),
            Target::None => (String::new(), false),
        };
        let result = match (judged, check.target) {
            (None, _) => "not run",
            (_, Target::None) => "",
            _ if met => "met",
            _ => "**not met**",
        };
        vec![
            format!("{}{suffix}", check.figure),
            shown(figure).unwrap_or_default(),
            baseline.map(|found| found.name.clone()).or(check.baseline.clone()).unwrap_or_default(),
            shown(baseline).unwrap_or_default(),
            ratio.map(|ratio| format!("{ratio:.2}x")).unwrap_or_default(),
            target,
            result.into(),
        ]
    }
}

impl Figure {
    fn sorted(&self, metric: Metric) -> Vec<f64> {
        let mut values: Vec<_> = self.samples.iter().filter_map(metric).collect();
        values.sort_by(f64::total_cmp);
        values
    }

    fn median(&self, metric: Metric) -> Option<f64> {
        let values = self.sorted(metric);
        let last = values.len().checked_sub(1)?;
        Some(values[last / 2].midpoint(values[last.div_ceil(2)]))
    }

    fn details(&self) -> Vec<String> {
        let median = |metric| self.median(metric).map(number).unwrap_or_default();
        let values = self.sorted(VALUE);
        let range = format!("{} to {}", number(values[0]), number(values[values.len() - 1]));
        let value = format!("{} {}", median(VALUE), self.samples[0].unit);
        let details = DETAILS.map(|(_, metric)| median(metric));
        [self.name.clone(), value, range].into_iter().chain(details).collect()
    }
}

fn table<'a>(
    headings: impl IntoIterator<Item = &'a str>,
    lines: impl Iterator<Item = Vec<String>>,
) -> String {
    let headings: Vec<_> = headings.into_iter().map(String::from).collect();
    let rule = vec!["---".to_owned(); headings.len()];
    let lines = [headings, rule].into_iter().chain(lines);
    lines.map(|cells| format!("| {} |\n", cells.join(" | "))).collect()
}

/// At least three significant digits.
fn number(value: f64) -> String {
    match value {
        0.0 => "0".into(),
        10_000.0..f64::INFINITY => number(value / 1e3) + "k",
        _ => format!("{value:.*}", (2.0 - value.log10().floor()).max(0.0) as usize),
    }
}
