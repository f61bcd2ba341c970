"""`phys-mamba evaluate-detection`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..utils import defaults
from .errors import raise_on_input_errors
from .options import RestorerOptions, ThresholdOption, get_weights_name
from .result_output import BaselinesOption, CompareOption, ImageListOption, ReportOptions, print_results


def run_evaluate_detection(
    dataset_path: Annotated[
        Path, Argument(metavar="DATASET", help="A COCO, YOLO or VOC directory, a .json or a data.yaml.")
    ],
    *,
    split: Annotated[str | None, Option(help="train, val or test. Default: test, or the only one.")] = None,
    model: Annotated[Path | None, Option(help="Ultralytics weights instead of the included ones.")] = None,
    threshold: ThresholdOption = defaults.THRESHOLD,
    iou: Annotated[float, Option(help="The IoU threshold of non-maximum suppression.")] = defaults.IOU,
    image_size: Annotated[
        int, Option(help="The longest side of the detector's input; 0 is as trained.")
    ] = defaults.IMAGE_SIZE,
    image_list: ImageListOption = None,
    compare: CompareOption = None,
    baselines: BaselinesOption = False,
    output_options: ReportOptions,
    restorer_options: RestorerOptions,
) -> None:
    """Score one fixed detector on raw and on restored images."""
    from ..datasets import labels

    output_options.check_paths([dataset_path, image_list])
    dataset, split = labels.read_labeled_split(dataset_path, split)

    # These imports are slow, so they follow the validation of the data set.
    from ..detection.detector import Detector
    from ..evaluation.detection import detection_evaluation
    from ..evaluation.methods import MethodSet
    from ..evaluation.reports.html_report import render_detection_report

    if image_list:
        dataset = detection_evaluation.select_listed_images(dataset, image_list)
    detector = Detector(model, restorer_options.device, threshold, iou, image_size)
    restorer = restorer_options.create_restorer()
    protocol = {
        "source": dataset_path.resolve().name,
        "split": split,
        "model": get_weights_name(model),
        **restorer_options.build_protocol(restorer),
        "threshold": threshold,
        "iou": iou,
        "image_size": detector.image_size,
    }
    methods = MethodSet(restorer, detection_evaluation.to_image_pairs(dataset.images), compare or [], baselines)
    results = detection_evaluation.evaluate_detector(protocol, dataset, detector, methods)
    print_results(results.protocol, results.build_tables())
    print(f"\n{results.note}")
    output_options.write_json(results.summary)
    output_options.write_report(lambda: render_detection_report(results))
    raise_on_input_errors(results.error_count)
