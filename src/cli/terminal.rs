//! What people see: notes, tables and progress.

use std::{
    fmt::Display,
    io::{self, Write},
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::failure::{Context, Failure, Result};

const SHORT_TRANSFER: Duration = Duration::from_secs(1);

/// Writes a line to standard error. A closed standard error stops nothing.
pub fn note(text: impl Display) {
    let _ = io::stderr().write_all(format!("{}\n", escape(&text.to_string())).as_bytes());
}

/// Writes data to standard output.
pub fn print(data: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    written(stdout.write_all(data.as_ref()).and_then(|()| stdout.flush()))
}

/// The result of writing to an output, which may be a pipe.
pub fn written(result: io::Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Failure::OutputClosed),
        other => other.context("write the output"),
    }
}

/// Whether standard output is a pipe that nobody reads any more.
pub fn stdout_is_closed() -> bool {
    let stdout = io::stdout();
    let mut polled = [PollFd::new(&stdout, PollFlags::OUT)];
    poll(&mut polled, Some(&Timespec::default())).is_ok()
        && polled[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
}

/// Makes text safe for one line of a terminal: no control sequence and no change of direction.
pub fn escape(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Aligned columns under a heading, with every cell escaped.
pub fn table(heading: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let cell = |text: &str| if text.is_empty() { "-".to_owned() } else { escape(text) };
    let mut lines: Vec<Vec<String>> = vec![heading.iter().map(|title| cell(title)).collect()];
    lines.extend(rows.map(|row| row.iter().map(|text| cell(text)).collect()));
    let mut widths = vec![0; heading.len()];
    for line in &lines {
        for (width, text) in widths.iter_mut().zip(line) {
            *width = text.chars().count().max(*width);
        }
    }
    let mut table = String::new();
    for line in &lines {
        for (width, text) in widths.iter().zip(line) {
            table.push_str(text);
            table.push_str(&" ".repeat(width + 2 - text.chars().count()));
        }
        table.truncate(table.trim_end_matches(' ').len());
        table.push('\n');
    }
    table
}

/// A bar that appears once a transfer has proved long, and only on a terminal.
pub struct Progress {
    bar: ProgressBar,
    hidden_since: Option<Instant>,
}

impl Progress {
    pub fn new(size: Option<u64>) -> Self {
        let template = match size {
            Some(_) => "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
            None => "{spinner} {bytes} {bytes_per_sec}",
        };
        let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
        let bar = ProgressBar::with_draw_target(size, ProgressDrawTarget::hidden())
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        Self { bar, hidden_since: Some(Instant::now()) }
    }

    pub fn reach(&mut self, offset: u64) {
        if self.hidden_since.take_if(|since| since.elapsed() > SHORT_TRANSFER).is_some() {
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        self.bar.set_position(offset);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_cannot_move_the_cursor_or_start_a_row() {
        let rows = [vec!["é\x1b[2J\n".to_owned(), String::new(), "a\u{202e}".to_owned()]];
        assert_eq!(
            table(&["A", "B", "C"], rows.into_iter()),
            "A             B  C\né\\u{1b}[2J\\n  -  a\\u{202e}\n"
        );
    }
}
