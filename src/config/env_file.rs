//! Variables from a file, such as the environment of Nomad's unit.

use std::path::Path;

use zeroize::Zeroizing;

use super::client_settings::setting;
use crate::error::finding::Finding;
use crate::refresh::read::read_file;
use crate::util::encoding::to_utf8;

/// Nothing is expanded or run. Blocks.
pub(super) fn read_variables(path: &Path) -> Result<Vec<(String, String)>, Finding> {
    let bytes = to_utf8(&read_file(path)?.bytes);
    let text = Zeroizing::new(String::from_utf8_lossy(&bytes).into_owned());
    if text.contains('\0') {
        let pairs = text.split('\0').filter_map(|pair| pair.split_once('='));
        return Ok(pairs.map(|(name, value)| (name.into(), value.into())).collect());
    }
    let (mut variables, mut lines) = (Vec::new(), (1..).zip(text.lines()));
    while let Some((number, line)) = lines.next() {
        let line = line.trim();
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        // The line may hold a token, so it is not quoted.
        let mistake = |problem| {
            setting(format!("line {number}: {problem}"), "write it as NAME=value").at(path)
        };
        let (name, value) = line
            .strip_prefix("export ")
            .unwrap_or(line)
            .split_once('=')
            .ok_or_else(|| mistake("there is no ="))?;
        let mut value = value.trim().to_owned();
        if let Some(quote) = value.chars().next().filter(|first| "\"'".contains(*first)) {
            while !value[1..].contains(quote) {
                value = value
                    + "\n"
                    + lines.next().ok_or_else(|| mistake("the quote is not closed"))?.1;
            }
            value = value[1..].split(quote).next().unwrap_or_default().into();
        }
        variables.push((name.trim().into(), value));
    }
    Ok(variables)
}
