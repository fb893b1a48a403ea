"""Ops on what is no numeric tensor: strings, sequences, optionals and subgraphs."""

#: The ops that each module defines.
OPS = {
    "control": "If Loop Scan",
    "grams": "TfIdfVectorizer",
    "regex": "RegexFullMatch com.microsoft::Tokenizer",
    "sequences": """
        ConcatFromSequence Optional OptionalGetElement OptionalHasElement SequenceAt
        SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SplitToSequence
    """,
    "strings": "StringConcat StringNormalizer StringSplit",
}
