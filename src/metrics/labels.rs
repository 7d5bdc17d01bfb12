//! The `identity` labels of things that may share a name.

use std::collections::HashSet;

/// A label for each kind and name, distinct within its kind. The first holder of a name keeps it,
/// and the others get `#2`, `#3` and so on after it.
pub(super) fn distinct_labels(names: &[(&str, &str)]) -> Vec<String> {
    // A real name such as `a#2` is never given to another, even if its holder comes later.
    let real: HashSet<_> = names.iter().copied().collect();
    let mut given = HashSet::new();
    let mut labels = Vec::new();
    for &(kind, name) in names {
        let mut label = name.to_owned();
        let mut number = 1;
        while given.contains(&(kind, label.clone()))
            || (number > 1 && real.contains(&(kind, label.as_str())))
        {
            number += 1;
            label = format!("{name}#{number}");
        }
        given.insert((kind, label.clone()));
        labels.push(label);
    }
    labels
}
