//! The samples of one scrape.

use std::{collections::BTreeMap, fmt};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder, prometheus_text},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge, histogram::Histogram},
    registry::Registry,
};

pub use prometheus_text::CONTENT_TYPE;

pub type Labels<'a> = &'a [(&'static str, &'a str)];
type Name = &'static str;

/// Numbers with the same name and labels are added up, so no series appears twice.
#[derive(Clone, Debug, Default)]
pub struct Sheet(BTreeMap<Name, Family>);

#[derive(Clone, Debug)]
struct Family {
    help: &'static str,
    kind: MetricType,
    samples: BTreeMap<Vec<(&'static str, String)>, Sample>,
}

#[derive(Clone, Debug)]
enum Sample {
    Number(f64),
    Histogram(Histogram),
}

impl Sheet {
    /// The name gains `_total`.
    pub fn counter(&mut self, name: Name, help: &'static str, labels: Labels, value: f64) {
        self.put(name, help, MetricType::Counter, labels, Sample::Number(value));
    }

    pub fn gauge(&mut self, name: Name, help: &'static str, labels: Labels, value: f64) {
        self.put(name, help, MetricType::Gauge, labels, Sample::Number(value));
    }

    pub fn histogram(&mut self, name: Name, help: &'static str, labels: Labels, of: &Histogram) {
        self.put(name, help, MetricType::Histogram, labels, Sample::Histogram(of.clone()));
    }

    pub fn absorb(&mut self, other: &Self) {
        for (name, Family { help, kind, samples }) in &other.0 {
            for (labels, sample) in samples {
                let labels: Vec<_> = labels.iter().map(|(key, value)| (*key, &**value)).collect();
                self.put(name, help, *kind, &labels, sample.clone());
            }
        }
    }

    fn put(
        &mut self,
        name: Name,
        help: &'static str,
        kind: MetricType,
        labels: Labels,
        new: Sample,
    ) {
        let family = self.0.entry(name).or_insert(Family { help, kind, samples: BTreeMap::new() });
        let labels = labels.iter().map(|&(key, value)| (key, value.to_owned())).collect();
        match (family.samples.entry(labels).or_insert(Sample::Number(0.0)), new) {
            (Sample::Number(sum), Sample::Number(more)) => *sum += more,
            (sample, new) => *sample = new,
        }
    }

    /// In Prometheus's text format.
    pub fn into_text(self) -> Result<String, fmt::Error> {
        let (mut registry, mut text) = (Registry::default(), String::new());
        registry.register_collector(Box::new(self));
        prometheus_text::encode(&mut text, &registry).map(|()| text)
    }
}

impl Collector for Sheet {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (name, Family { help, kind, samples }) in &self.0 {
            let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
            for (labels, sample) in samples {
                sample.encode(*kind, family.encode_family(labels)?)?;
            }
        }
        Ok(())
    }
}

impl Sample {
    fn encode(&self, kind: MetricType, encoder: MetricEncoder) -> fmt::Result {
        match (self, kind) {
            (Self::Histogram(histogram), _) => histogram.encode(encoder),
            (&Self::Number(value), MetricType::Counter) => ConstCounter::new(value).encode(encoder),
            (&Self::Number(value), _) => ConstGauge::new(value).encode(encoder),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_stays_text_and_its_series_appears_once() {
        let mut sheet = Sheet::default();
        for _ in 0..2 {
            sheet.counter("things", "Things.", &[("name", "a\"} 1\n\\")], 2.0);
        }
        let text = sheet.into_text().unwrap();
        let samples: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
        assert_eq!(samples, [r#"things_total{name="a\"} 1\n\\"} 4.0"#]);
    }
}
