"""The subcommands that read a user's own files: `prepare`, `predict` and `audit`."""

from typing import Annotated, Any

import typer

import ray_ood
from ray_ood.io import process_state


def option(metavar: str, text: str, default: str = "none", repeat: bool = False) -> Any:
    """An option that takes a value. A required one has the `default` "", and shows none."""
    text += " May be repeated." * repeat + (f" Default: {default}." if default else "")
    return typer.Option(help=text, metavar=metavar, show_default=False)


def switch(name: str, text: str) -> Any:
    return typer.Option(name, help=f"{text} Default: off.")


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """Flags and keywords share their names, and a flag that was left out keeps its default."""
    return {key: value for key, value in flags.items() if value is not None and value is not False}


def _put_off_pandas() -> None:
    if process_state.is_ours():
        with process_state.preserved_over_import():
            from ray_ood.io.pandas_import import put_off_pandas
        put_off_pandas()


def _columns(text: str, default: str = "none") -> Any:
    return option("COL", text, default, repeat=True)


One = str | None
Many = list[str] | None
_DETECTED = "detected from the file"
Columns = Annotated[
    One, option("A,B,C", "The column names, for a file with no header row.", "the file's header")
]
Sheet = Annotated[One, option("NAME", "The sheet to read from an Excel workbook.", _DETECTED)]
Decimal = Annotated[One, option("point|comma", "The decimal separator of numbers.", _DETECTED)]
Dates = Annotated[
    One, option("day-first|month-first", "How to read a date such as 03/04/2024.", _DETECTED)
]
Text = Annotated[
    Many,
    option("COL", "The column of text that the model reads. Give it twice for pairs.", _DETECTED),
]
Image = Annotated[One, option("COL", "The column that names the image files.", _DETECTED)]
ImageRoot = Annotated[
    One,
    option(
        "DIR",
        "The folder that image paths are relative to.",
        "the table's folder, then the current one",
    ),
]
Unknown = Annotated[
    Many,
    option(
        "VALUE",
        "A label, attribute or environment value that means unknown, such as -1.",
        repeat=True,
    ),
]
Exact = Annotated[
    Many, _columns("Take this column's values exactly as written: 'Yes' and 'yes' stay different.")
]
IgnoreCase = Annotated[Many, _columns("Merge this column's values that differ only in case.")]
Run = Annotated[str, typer.Argument(help="A run's folder, or one model's folder in its winners/.")]
Method = Annotated[One, option("NAME", "The study whose model to use.", "the recommended study")]
Backbone = Annotated[
    One,
    option("DIR", "The frozen backbone's folder, if it has moved.", "the one used in training"),
]
TrustCode = Annotated[
    bool, switch("--trust-code", "Allow the Python code saved with a custom model to run.")
]


def prepare(
    name: Annotated[
        str, typer.Argument(help="`table`, `images`, or a benchmark's name from `ray-ood list`.")
    ],
    settings: Annotated[
        Many, typer.Argument(metavar="KEY=VALUE", help="Changes to a benchmark's settings.")
    ] = None,
    source: Annotated[
        Many,
        option(
            "PATH",
            "For `table`, a file or a folder of files; may be repeated. For `images`, the folder "
            "of images. For a benchmark, its archive or folder.",
            "a benchmark is downloaded",
        ),
    ] = None,
    out: Annotated[One, option("DIR", "The folder to write the dataset to.", "data/NAME")] = None,
    label: Annotated[
        One, option("COL", "The column of classes to predict. Required for a table.", "")
    ] = None,
    attribute: Annotated[
        Many,
        _columns(
            "A column that the model should not rely on, such as region. Each combination of "
            "class and attribute values is a group. 'age:25,45,65' bins a number, 'review~sent "
            "from my' is whether a text holds a phrase, and 'income:missing' whether it is empty.",
            "none, and `tune` infers groups",
        ),
    ] = None,
    environment: Annotated[
        One,
        option("COL", "The column that says where each row was collected, for IRM and V-REx."),
    ] = None,
    entity: Annotated[
        One, option("COL", "A column such as a patient id. Rows that share it stay in one split.")
    ] = None,
    weight: Annotated[
        One, option("COL", "How much each row counts, in training and in every metric.")
    ] = None,
    split: Annotated[
        One,
        option(
            "COL",
            "The column that assigns each row to train, validation or test.",
            "the splits that the data names, or else random ones",
        ),
    ] = None,
    draw_splits: Annotated[
        bool, switch("--draw-splits", "Split at random, ignoring any splits that the data names.")
    ] = False,
    time: Annotated[
        One, option("COL", "A date or a number. The latest rows become validation and test.")
    ] = None,
    time_order: Annotated[
        bool, switch("--time-order", "As --time, for rows that are in order of time.")
    ] = False,
    holdout: Annotated[
        Many,
        option("COL=VALUE", "Test on the matching rows, and never train on them.", repeat=True),
    ] = None,
    validation: Annotated[
        Many, option("PATH", "A file of validation rows.", "taken from --source", repeat=True)
    ] = None,
    test: Annotated[
        Many, option("PATH", "A file of test rows.", "taken from --source", repeat=True)
    ] = None,
    shares: Annotated[
        One, option("A,B,C", "The train, validation and test shares of a random split.", "70,15,15")
    ] = None,
    seed: Annotated[int | None, option("N", "The seed of the random split.", "0")] = None,
    text: Text = None,
    image: Image = None,
    image_root: ImageRoot = None,
    drop: Annotated[
        Many,
        _columns(
            "Leave this column out of the model's inputs. 'review~sent from my' cuts only that "
            "phrase out of it, in `predict` too."
        ),
    ] = None,
    keep: Annotated[
        Many, _columns("Use this column as an input, even if it looks like an id or the label.")
    ] = None,
    unknown: Unknown = None,
    exact: Exact = None,
    ignore_case: IgnoreCase = None,
    category: Annotated[Many, _columns("Read this column as categories.")] = None,
    number: Annotated[
        Many, _columns("Read this column as numbers. Words in it become missing values.")
    ] = None,
    date: Annotated[
        Many, _columns("Read this column as dates, including Excel's day numbers such as 45355.")
    ] = None,
    attribute_as_input: Annotated[
        bool, switch("--attribute-as-input", "Also give the attribute columns to the model.")
    ] = False,
    columns: Columns = None,
    sheet: Sheet = None,
    decimal: Decimal = None,
    dates: Dates = None,
    table: Annotated[
        One,
        option(
            "PATH",
            "For `images`, a table of their labels or attributes.",
            "the folder's metadata.csv, if it has one",
        ),
    ] = None,
    layout: Annotated[
        One,
        option(
            "A/B",
            "For `images`, what each level of folders means, such as environment/class.",
            "detected from the folders' names",
        ),
    ] = None,
    first_frame: Annotated[
        bool,
        switch(
            "--first-frame", "Accept animations and multi-page TIFFs, and use their first frame."
        ),
    ] = False,
    size: Annotated[
        int | None,
        option("N", "The side, in pixels, of the square image that the model reads.", "224"),
    ] = None,
    resize: Annotated[
        int | None,
        option("N", "Resize images to this side, then crop to --size.", "--size, so no crop"),
    ] = None,
    fit: Annotated[
        One, option("stretch|crop|pad", "How to make an image square.", "stretch")
    ] = None,
    augment: Annotated[
        bool, switch("--augment", "Randomly crop and flip the images during fine-tuning.")
    ] = False,
) -> None:
    """Turn a table, images or a benchmark into a dataset for `tune`."""
    ray_ood.prepare(**given(locals()))


def predict(
    run: Run,
    source: Annotated[
        list[str], option("PATH", "A table, an image, or a folder of either.", "", repeat=True)
    ],
    out: Annotated[
        str, option("PATH", "The .csv, .tsv, .xlsx, .jsonl or .parquet file to write.", "")
    ],
    method: Method = None,
    prefix: Annotated[
        One, option("TEXT", "Text to put before the names of the new columns.")
    ] = None,
    backbone: Backbone = None,
    allow_unseen: Annotated[
        Many, _columns("Predict even if none of this column's values occurred in training.")
    ] = None,
    trust_code: TrustCode = False,
    text: Text = None,
    image: Image = None,
    image_root: ImageRoot = None,
    columns: Columns = None,
    sheet: Sheet = None,
    decimal: Decimal = None,
    dates: Dates = None,
) -> None:
    """Predict classes and probabilities for new rows or images."""
    _put_off_pandas()
    ray_ood.predict(**given(locals()))


def _gate(rates: str) -> Any:
    meaning = f"Exit with status 1 if two attributes' {rates} differ by more than this."
    return option("X", f"{meaning} 0.05 and 5 both mean 5 points.", "no maximum")


def audit(
    source: Annotated[
        str, typer.Argument(help="A table of true labels and a model's predictions.")
    ],
    label: Annotated[str, option("COL", "The column of true labels.", "")],
    prediction: Annotated[
        One, option("COL", "The column of predicted labels.", "`prediction`")
    ] = None,
    attribute: Annotated[
        Many,
        _columns(
            "A column that splits each class into groups. 'age:25,45,65' bins a number.",
            "one group per class",
        ),
    ] = None,
    score: Annotated[
        Many,
        option(
            "COL",
            "The column of one class's scores or probabilities. Give one, or one for each class.",
            "the probability_CLASS columns that `predict` writes",
        ),
    ] = None,
    positive: Annotated[
        One,
        option(
            "CLASS",
            "The positive class, for sensitivity, specificity and average precision.",
            "the class of --score, or else chosen as in `tune`",
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        option(
            "X",
            "Make the predictions by cutting --score at this value.",
            "0.5 for probabilities, if there is no column of predictions",
        ),
    ] = None,
    weight: Annotated[One, option("COL", "How much each row counts in the metrics.")] = None,
    train: Annotated[
        One,
        option(
            "PATH",
            "The training table or prepared dataset. Adds the accuracy with each group weighted "
            "by its share of those rows.",
        ),
    ] = None,
    min_worst_group: Annotated[
        float | None,
        option(
            "X",
            "Exit with status 1 if the worst group's accuracy is below this. 0.8 and 80 both "
            "mean 80%.",
            "no minimum",
        ),
    ] = None,
    max_equalized_odds: Annotated[float | None, _gate("true or false positive rates")] = None,
    max_equal_opportunity: Annotated[float | None, _gate("true positive rates")] = None,
    max_demographic_parity: Annotated[float | None, _gate("shares predicted positive")] = None,
    skip_unlabelled: Annotated[
        bool,
        switch("--skip-unlabelled", "Apply those bounds even if most rows have no label."),
    ] = False,
    find_slices: Annotated[
        bool,
        switch("--find-slices", "Search the other columns for rules under which the model fails."),
    ] = False,
    json: Annotated[bool, switch("--json", "Print the metrics as JSON.")] = False,
    unknown: Unknown = None,
    exact: Exact = None,
    ignore_case: IgnoreCase = None,
    columns: Columns = None,
    sheet: Sheet = None,
    decimal: Decimal = None,
) -> None:
    """Measure any model's predictions in each group."""
    _put_off_pandas()
    if not ray_ood.audit(**given(locals())).get("passed", True):
        raise typer.Exit(1)
